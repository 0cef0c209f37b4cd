/* A GPU that answers some of NVML's queries, as integrated ones do. */
enum { OK = 0, NOT_SUPPORTED = 3 };

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { *gpu = (void *)1; return OK; }
int nvmlDeviceGetUtilizationRates(void *gpu, unsigned *rates) { rates[0] = 73; rates[1] = 5; return OK; }
int nvmlDeviceGetClockInfo(void *gpu, unsigned kind, unsigned *mhz) { *mhz = 1400; return OK; }
int nvmlDeviceGetTemperature(void *gpu, unsigned sensor, unsigned *degrees) { *degrees = 52; return OK; }
int nvmlDeviceGetPowerUsage(void *gpu, unsigned *milliwatts) { *milliwatts = 9000; return OK; }
int nvmlDeviceGetFanSpeed(void *gpu, unsigned *percent) { return NOT_SUPPORTED; }
/* Idle, which is no throttling. */
int nvmlDeviceGetCurrentClocksThrottleReasons(void *gpu, unsigned long long *reasons) { *reasons = 1; return OK; }

"""Made-up root folders of four Jetsons, each with its release's layout and traps."""

import os


def write(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return root


def _zones(root, **zones):
    """None is a zone that exists and cannot be read."""
    for number, (name, millidegrees) in enumerate(zones.items()):
        zone = f"sys/devices/virtual/thermal/thermal_zone{number}"
        write(root, {f"{zone}/type": name.replace("_", "-")})
        if millidegrees is None:
            os.mkfifo(root / zone / "temp")  # a plain open would hang, as on the board
        else:
            write(root, {f"{zone}/temp": millidegrees})
        (root / "sys/class/thermal").mkdir(parents=True, exist_ok=True)
        (root / f"sys/class/thermal/thermal_zone{number}").symlink_to(
            f"../../devices/virtual/thermal/thermal_zone{number}"
        )


def _cooling(root, states):
    for number, (kind, state) in enumerate(states.items()):
        write(root / f"sys/class/thermal/cooling_device{number}", {"type": kind, "cur_state": state})


def _gpu(root, node, hertz, per_mille=None, folder="17000000.gpu"):
    files = {"cur_freq": hertz, "min_freq": 10**8, "max_freq": 10**9, "governor": "simple", "device/of_node/name": node}
    write(root / "sys/class/devfreq" / folder, files | ({} if per_mille is None else {"device/load": per_mille}))


def _ina3221(root, address, rails):
    chip = write(root / "sys/bus/i2c/devices" / address, {"name": "ina3221"}) / "hwmon/hwmon1"
    for channel, (label, millivolts, milliamperes) in rails.items():
        write(
            chip, {f"in{channel}_label": label, f"in{channel}_input": millivolts, f"curr{channel}_input": milliamperes}
        )


def _power_mode(root, name):
    present = f"NVPM WARN: fan mode is not set!\nNV Power Mode: {name}\n0"
    every = f"POWER_MODEL: ID=0 NAME={name}\nPM_CONFIG: DEFAULT={name}(0)"
    write(root, {"usr/sbin/nvpmodel": f"#!/bin/sh\n[ $1 = -q ] && echo '{present}' || echo '{every}'"})
    (root / "usr/sbin/nvpmodel").chmod(0o755)


def nano(root):
    _zones(root, AO_therm=44000, CPU_therm=38500, GPU_therm=37000, PMIC_Die=100000, thermal_fan_est=37750)
    _cooling(root, {"pwm-fan": 2, "cpu-floor": 3, "cpu-balanced": 0, "gpu-balanced": 0})
    _gpu(root, "gpu", 921600000, folder="57000000.gpu")
    _power_mode(root, "MAXN")
    chip = write(root / "sys/bus/i2c/devices/6-0040", {"name": "ina3221x"}) / "iio:device0"
    for channel, (rail, milliwatts) in enumerate({"POM_5V_IN": 4200, "POM_5V_GPU": 1900, "POM_5V_CPU": 600}.items()):
        write(chip, {f"rail_name_{channel}": rail, f"in_power{channel}_input": milliwatts})
    return write(root, {"sys/devices/gpu.0/load": 997, "sys/devices/pwm-fan/cur_pwm": 0})


def xavier(root):
    _zones(root, CPU_therm=51000, GPU_therm=-256000, PMIC_Die=50000, AUX_therm=49500)
    _cooling(root, {"thermal-cpufreq-0": 0, "thermal-devfreq-0": 2})
    _gpu(root, "gv11b", 114750000)
    _ina3221(
        root,
        "7-0040",
        {1: ("VDD_IN", 5000, 1200), 2: ("VDD_CPU_GPU_CV", 5000, 300), 7: ("sum of shunt voltages", 9, 9)},
    )
    _power_mode(root, "MODE_20W_6CORE")
    return write(root, {"sys/devices/platform/gpu.0/load": 0, "sys/class/hwmon/hwmon3/pwm1": 255})


def orin(root, unreadable_zones=True):
    zones = {"cv0_thermal": None, "cv1_thermal": None} if unreadable_zones else {"cv0_thermal": -256000}
    _zones(root, cpu_thermal=61281, gpu_thermal=58000, **zones, tj_thermal=61281)
    _cooling(root, {"cpufreq-cpu0": 0, "devfreq-17000000.gpu": 0, "pwm-fan": 1, "hot-surface-alert": 1})
    _gpu(root, "vic", 115200000, 900, folder="15340000.vic")
    _gpu(root, "ga10b", 612000000, 425)
    first = {1: ("VDD_GPU_SOC", 20000, 500), 2: ("VDD_CPU_CV", 20000, 100), 3: ("VIN_SYS_5V0", 5000, 800)}
    _ina3221(root, "1-0040", first | {7: ("sum of shunt voltages", 900, 900)})
    _ina3221(root, "1-0041", {1: ("NC", 5000, 5000), 2: ("VDDQ_VDD2_1V8AO", 5000, 200)})
    _power_mode(root, "MODE_30W")
    return write(
        root, {"sys/class/hwmon/hwmon2/pwm1": 51, "sys/class/hwmon/hwmon2/name": "pwmfan", "dev/nvidiactl": ""}
    )


def thor(root):
    _zones(root, cpu_thermal=47000, tj_thermal=48000, gpu_thermal=None)
    write(root / "sys/class/devfreq/gpu-gpc-0", {"cur_freq": 1575000000})
    _ina3221(root, "2-0040", {1: ("VDD_GPU", 12000, 1000)})
    write(root / "sys/bus/i2c/devices/2-0044", {"name": "ina238", "hwmon/hwmon5/power1_input": 41250000})
    return write(root, {"dev/nvidiactl": ""})

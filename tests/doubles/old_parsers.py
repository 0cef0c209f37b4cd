"""What the ONNX parsers of TensorRT 8.0 and 8.2 refuse, for the double."""

import io


def fields(message, wanted):
    """Yield the values of one field of a protobuf message. The old Pythons have no onnx package."""
    stream = io.BytesIO(message)

    def varint(shift=0):
        byte = stream.read(1)[0]
        return (byte & 127) << shift | (varint(shift + 7) if byte & 128 else 0)

    while stream.tell() < len(message):
        number, kind = divmod(varint(), 8)
        value = varint() if kind == 0 else stream.read(varint() if kind == 2 else {1: 8, 5: 4}[kind])
        if number == wanted:
            yield value


def refusal_before_8_4(model):
    """Return what the parsers of 8.0 and 8.2 say to forms that later ones take."""
    graph = next(fields(model, 7))
    opset = next(next(fields(entry, 2)) for entry in fields(model, 8) if not any(fields(entry, 1)))
    constants = {next(fields(tensor, 8)) for tensor in fields(graph, 5)}
    for node in fields(graph, 1):
        operator, inputs = next(fields(node, 4)), list(fields(node, 1))
        if operator == b"Constant":
            constants.update(fields(node, 2))
        if operator == b"Reshape" and opset >= 14 and not any(fields(node, 5)):
            return "Attribute not found: allowzero"
        if operator == b"Resize" and len(inputs) < 4 and inputs[-1] not in constants:
            return 'scales.is_weights() && "Resize scales must be an initializer!"'
    return None

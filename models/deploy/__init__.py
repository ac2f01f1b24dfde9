"""Using a trained detector: on images, on folders and as an ONNX file."""

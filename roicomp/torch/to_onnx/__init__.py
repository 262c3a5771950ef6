"""Programs under `torch.onnx.export`: each op, spelt in calls that both exporters turn into standard ONNX."""

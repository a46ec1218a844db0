"""Using a trained model: predictions for image files, and export to ONNX."""

from l0defense.deployment.onnx_export import export_onnx
from l0defense.deployment.prediction import Prediction, predict_files

__all__ = ["Prediction", "export_onnx", "predict_files"]

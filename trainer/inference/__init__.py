"""Using a trained model: scoring, predicting and exporting."""

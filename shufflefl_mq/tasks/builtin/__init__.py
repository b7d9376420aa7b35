"""The built-in image classification tasks."""

"""Local training on PyTorch: tasks, pFedMe and fine-tuning."""

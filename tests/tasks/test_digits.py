import torch

from shufflefl_mq.tasks.builtin.digits import create_digits_task


def test_no_test_image_is_a_training_image():
    task = create_digits_task()
    training, test = task.data().tensors[0], task.test().tensors[0]
    assert (len(training), len(test)) == (1500, 297)
    assert len(torch.cat([training, test]).unique(dim=0)) == 1797

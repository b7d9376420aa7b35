"""LoRA (Hu et al., 2021) on a Hugging Face model. Needs `pip install transformers peft`, and 91 MB.

The texts are on every machine: does the first sentence of a docstring describe an operating system, or mathematics?
"""

import os
import re

import scipy.special
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from shufflefl_mq import Task, simulate

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
rows = [
    {**tokenizer(sentence[0], truncation=True, max_length=8), "labels": label}
    for label, module in enumerate([os, scipy.special])
    for function in list(filter(callable, vars(module).values()))[::2]
    if (sentence := re.search(r"[A-Z][a-z]+ .+", function.__doc__ or ""))
]


def build_model():
    base = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, num_labels=2)
    lora = LoraConfig(task_type="SEQ_CLS", r=1, target_modules=["value"], layers_to_transform=[5])
    return get_peft_model(base, lora)


defaults = {"clients": 100, "rounds": 15, "training": {"alone_steps": 0}}
collator = DataCollatorWithPadding(tokenizer)
task = Task(model=build_model, loss=nn.CrossEntropyLoss(), data=rows, collate=collator, defaults=defaults)

if __name__ == "__main__":
    result = simulate(task, epsilon=8)
    print(f"global {result.global_accuracy:.1%}, personal {result.personal_accuracy:.1%}")

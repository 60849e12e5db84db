"""Tagging accuracy against transformers at equal settings: python -m benchmarks.tagging TRAIN TEST [EPOCHS [MODEL]]"""

from __future__ import annotations

import random
import sys
import tempfile

import torch
import transformers

import minibert
from benchmarks.measure import MBERT, choose_precision
from benchmarks.rivals import Rival
from minibert.data import documents
from minibert.data.sources import resolve_sources
from minibert.data.tagged_documents import read_tagged_documents
from minibert.tasks.tag.spec import TagSettings
from minibert.training.schedule import Schedule

LR = 5e-5  # transformers' default, in all layers on both sides


def measure_rival_accuracy(train_path: str, test_path: str, settings: TagSettings) -> float:
    transformers.set_seed(settings.seed)
    train_sentences, test_sentences = (read_tagged_documents(resolve_sources(name)) for name in (train_path, test_path))
    classes = sorted({label for sentence in train_sentences + test_sentences for label in sentence.labels})
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    model = transformers.AutoModelForTokenClassification.from_pretrained(settings.model, num_labels=len(classes))

    def collate_sentences(sentences: list[documents.Document]) -> dict[str, torch.Tensor]:
        inputs = tokenizer([s.words for s in sentences], is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(inputs.input_ids, -100)
        for row, sentence in enumerate(sentences):
            for word_index, label in enumerate(sentence.labels):
                labels[row, inputs.word_to_tokens(row, word_index).start] = classes.index(label)
        return {**inputs, "labels": labels}

    rival = Rival(model, choose_precision())
    schedule = Schedule(settings, len(train_sentences))
    batch_size = settings.batch_size
    for step in range(schedule.step_count):
        if not (start := step % schedule.steps_per_epoch * batch_size):
            random.shuffle(train_sentences)
        rival.train_step([collate_sentences(train_sentences[start : start + batch_size])], schedule.get_lr(step))
    test_sentences.sort(key=lambda sentence: len("".join(sentence.words)))
    correct_count = 0
    with torch.no_grad():
        for start in range(0, len(test_sentences), batch_size):
            batch = collate_sentences(test_sentences[start : start + batch_size])
            inputs = {name: value.to(rival.device) for name, value in batch.items()}
            correct_count += int((model.eval()(**inputs).logits.argmax(-1) == inputs["labels"]).sum())
    return correct_count / sum(len(sentence.words) for sentence in test_sentences)


def main(train_path: str, test_path: str, epochs: str = "3", model: str = MBERT) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        result = minibert.train(
            "tag", model=model, data=train_path, epochs=epochs, lr=LR, layer_decay=1, eval_share=0, out=scratch
        )
        print(f"minibert: {minibert.evaluate(result, data=test_path)['accuracy']:.4f}", flush=True)
    settings = TagSettings(model=model, epochs=int(epochs), lr=LR)
    print(f"transformers: {measure_rival_accuracy(train_path, test_path, settings):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

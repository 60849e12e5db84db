"""From texts to their vectors. A GPU computes one chunk of texts while the host tokenizes the next."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, chain
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minibert.backend.cpu_ops import encode_batches
from minibert.console import format_count, print_notice
from minibert.data.batch import batch_by_token_budget
from minibert.errors import UserError
from minibert.inference.coverage import Coverage, create_unreadable_error
from minibert.inference.pooling import SentenceConfig, SentenceHead
from minibert.model import Bert, PackedSequences
from minibert.tokenizer.base import Tokenizer
from minibert.tokenizer.cleaning import Cleaner

CPU_CHUNK_SIZE = 1024  # texts: enough to sort into even batches, few enough to stream
GPU_CHUNK_SIZE = 4096
NPY_DTYPE = "<f4"


class SentenceTokenizer:
    """Cleans and tokenizes texts for a sentence-embedding model, or for a plain encoder if `config` is None."""

    def __init__(
        self, tokenizer: Tokenizer, clean: Cleaner, config: SentenceConfig | None, prompt: str | None = None
    ) -> None:
        """`prompt` precedes every text. None stands for the model's default."""
        self.tokenizer = tokenizer
        self.clean = clean
        self.config = config
        if prompt is None and config:
            prompt = config.prompts.get(config.default_prompt_name or "")
        self.prompt = prompt or ""
        self.prompt_ids = self.tokenize([""])[0] if self.prompt else []
        # The first position that is pooled.
        self.first_position = len(self.prompt_ids) + 1 if self.prompt and config and not config.include_prompt else 0

    def tokenize(self, texts: Iterable[str]) -> list[list[int]]:
        """Return the ids of the prompt and each text, not truncated and without the special tokens around them."""
        prompted = [self.prompt + self.clean(text) for text in texts]
        if self.config and self.config.do_lower_case:
            prompted = self.convert_to_lowercase(prompted)
        # In sentence-transformers a literal `[SEP]` is that token, and some models expect one after a title.
        return self.tokenizer.tokenize_batch(prompted, specials=self.config is not None)

    def convert_to_lowercase(self, texts: list[str]) -> list[str]:
        """As the tokenizers library does: letter by letter, so with no final sigma, and not within special tokens."""
        special_token = re.compile(f"({'|'.join(map(re.escape, self.tokenizer.special_tokens.values()))})")
        return [
            "".join(part if index % 2 else part.replace("Σ", "σ").lower() for index, part in enumerate(parts))
            for parts in map(special_token.split, texts)
        ]

    def remove_prompt(self, ids: list[int]) -> list[int]:
        """Return the ids of the text alone. The prompt's last token may have merged with the text."""
        count = len(self.prompt_ids)
        return ids[count - (ids[:count] != self.prompt_ids) :] if count else ids


class Embedder:
    """One call of `embed`, with its counts of unknown words and truncated texts.

    `members` has an encoder and its head for each model of an ensemble. Their unit vectors are concatenated, so that a
    cosine similarity is the mean of theirs. Where `tokenizer` has no config, a long text is read in parts.
    """

    def __init__(self, members: Sequence[tuple[Bert, SentenceHead]], tokenizer: SentenceTokenizer) -> None:
        self.members = members
        self.tokenizer = tokenizer
        bert, head = members[0]
        self.device = bert.words.weight.device
        self.max_length = head.config.max_length
        self.dimension = sum(head.dimension for _, head in members)
        self.coverage = Coverage(tokenizer.tokenizer)
        self.truncated_count = 0
        self.skipped_count = 0

    def embed_chunks(self, texts: Iterable[str], strict: bool) -> Iterator[Tensor]:
        """Yield the fp32 vectors [chunk, dimension] on the CPU, in order.

        A text with no known word raises `UserError` if `strict`. Otherwise it gets zeros, as a blank text does.
        """
        wait_for_previous = None
        for chunk in batched(texts, CPU_CHUNK_SIZE if self.device.type == "cpu" else GPU_CHUNK_SIZE):
            encoded = self.tokenizer.tokenize(chunk)
            wait_for_vectors = self.start_embedding(encoded, self.select_texts(chunk, encoded, strict))
            if wait_for_previous:
                yield wait_for_previous()
            wait_for_previous = wait_for_vectors
        if wait_for_previous:
            yield wait_for_previous()

    def embed(self, texts: Iterable[str], strict: bool) -> Tensor:
        """Return all of `embed_chunks` as one tensor [n, dimension]."""
        return torch.cat([torch.empty(0, self.dimension), *self.embed_chunks(texts, strict)])

    def select_texts(self, texts: Sequence[str], encoded: list[list[int]], strict: bool) -> list[int]:
        """Return the indices of the texts that get a vector."""
        indices = []
        for index, (text, ids) in enumerate(zip(texts, encoded)):
            is_readable = self.coverage.add(self.tokenizer.remove_prompt(ids))
            if strict and not is_readable:
                raise create_unreadable_error(text)
            if is_readable and (strict or text.strip()):
                indices.append(index)
        self.skipped_count += len(texts) - len(indices)
        return indices

    def start_embedding(self, encoded: list[list[int]], indices: list[int]) -> Callable[[], Tensor]:
        """Launch the work for the texts at `indices`. Returns a function that waits for the vectors of all texts."""
        size = self.max_length - 2
        long_indices = [index for index in indices if len(encoded[index]) > size]
        parts = [(index, encoded[index][:size]) for index in indices]
        if self.tokenizer.config:
            self.truncated_count += len(long_indices)
        else:
            parts += [(i, encoded[i][n : n + size]) for i in long_indices for n in range(size, len(encoded[i]), size)]
        tokenizer = self.tokenizer.tokenizer
        sequences = [[tokenizer.cls_id, *ids, tokenizer.sep_id] for _, ids in parts]
        if not sequences:
            return lambda: torch.zeros(len(encoded), self.dimension)
        vectors, order = embed_sequences(self.members, sequences, self.tokenizer.first_position)
        wait_for_copy = start_copy_to_host(vectors)

        def collect_vectors() -> Tensor:
            result = torch.zeros(len(encoded), self.dimension)
            rows = torch.tensor([parts[index][0] for index in order])
            if len(parts) == len(indices):
                return result.index_copy_(0, rows, wait_for_copy())
            lengths = torch.tensor([float(len(sequences[index])) for index in order])
            weights = lengths / torch.bincount(rows, lengths)[rows]
            return result.index_add_(0, rows, wait_for_copy() * weights[:, None])

        return collect_vectors

    def report_counts(self) -> None:
        self.coverage.report()
        self.report_truncation()
        if self.skipped_count:
            print_notice(f"The vector is zero for {format_count(self.skipped_count, 'text')} without a known word.")

    def report_truncation(self) -> None:
        if self.truncated_count:
            counts = f"{self.truncated_count:,} of {self.coverage.text_count:,}"
            print_notice(f"{counts} texts are truncated to the model's {self.max_length} tokens.")


def pack_sequences(sequences: Sequence[list[int]], device: torch.device) -> PackedSequences:
    lengths = list(map(len, sequences))
    ids = np.fromiter(chain.from_iterable(sequences), np.int64, sum(lengths))
    return PackedSequences.from_lengths(torch.from_numpy(ids), lengths, device=device)


@torch.no_grad()
def embed_sequences(
    members: Sequence[tuple[Bert, SentenceHead]], sequences: Sequence[list[int]], first_position: int
) -> tuple[Tensor, list[int]]:
    """Return the vectors [n, dimension] on the device, without waiting for it, and the sequence index of each."""
    device = members[0][0].words.weight.device
    batch_indices = list(batch_by_token_budget(list(map(len, sequences)), device))
    batches = [pack_sequences([sequences[index] for index in indices], device) for indices in batch_indices]
    vectors = []
    for bert, head in members:
        outputs = zip(encode_batches(bert, batches), batches)
        vectors.append(torch.cat([head(hidden, b, len(b.lengths), first_position) for hidden, b in outputs]))
    order = list(chain.from_iterable(batch_indices))
    if len(members) == 1:
        return vectors[0], order
    return torch.cat([F.normalize(part, dim=1) for part in vectors], 1) / len(members) ** 0.5, order


def start_copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Queue a copy of `tensor` to the CPU. Returns a function that waits for that copy alone, and returns it."""
    if tensor.is_cpu:
        return lambda: tensor
    copy = tensor.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream(tensor.device).record_event()

    def wait_for_copy() -> Tensor:
        event.synchronize()
        return copy

    return wait_for_copy


def resolve_prompt(config: SentenceConfig | None, prompt: str | None, prompt_name: str | None) -> str | None:
    """Return the prompt that the arguments select, or None for the model's default."""
    if prompt_name is None:
        return prompt
    if prompt is not None:
        raise UserError("give either a prompt or a prompt's name, not both")
    prompts = config.prompts if config else {}
    if prompt_name not in prompts:
        names = ", ".join(prompts) or "none"
        raise UserError(f"the model has no prompt named {prompt_name} (it has: {names}); give the prompt's text")
    return prompts[prompt_name]


def write_npy(path: Path, chunks: Iterable[Tensor], dimension: int) -> int:
    """Write the rows of `chunks` as one fp32 array, without holding it in memory. Returns the number of rows."""
    header = {"descr": NPY_DTYPE, "fortran_order": False}
    row_count = 0
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header | {"shape": (0, dimension)})
        for chunk in chunks:
            file.write(chunk.numpy().astype(NPY_DTYPE, copy=False).tobytes())
            row_count += len(chunk)
        file.seek(0)  # numpy pads a header, so that its length is the same for any number of rows
        np.lib.format.write_array_header_1_0(file, header | {"shape": (row_count, dimension)})
    return row_count

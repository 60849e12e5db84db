"""Prepares an unfinished run for a resume after some of its files were deleted or corrupted."""

from __future__ import annotations

import shutil
from collections.abc import Mapping

from minibert.artifacts import Artifact, ArtifactDirectory
from minibert.console import print_notice
from minibert.layout import (
    BEST_SCORE_FILE,
    STAGE_DONE_FILE,
    find_done_stages,
    is_checkpoint_file,
    split_stage,
)


def repair_run(artifacts: ArtifactDirectory) -> None:
    """Restore what the run has another copy of, and mark other corrupt results to be computed again."""
    missing = {name: file for name, file in artifacts.find_missing_files().items() if not is_checkpoint_file(name)}
    lost = {name: file for name, file in missing.items() if not restore_model_file(artifacts, name, file)}
    remove_corrupt_stages(artifacts, lost)
    for name in (name for name in lost if lost[name].is_model_file):
        best_score_path = artifacts.root / split_stage(name)[0] / BEST_SCORE_FILE
        if best_score_path.exists():
            print_notice(f"{artifacts.root / name} is missing, so a later model replaces the best one.")
            artifacts.remove(best_score_path)


def restore_model_file(artifacts: ArtifactDirectory, name: str, missing: Artifact) -> bool:
    """Copy a missing model file, such as the tokenizer, from an equal file of the run. Returns whether one exists."""
    if not (missing.is_model_file and missing.checksum):
        return False
    for copy, artifact in artifacts.read_record().items():
        if artifact.checksum == missing.checksum and not artifacts.find_changed_files([copy]):
            path = artifacts.root / name
            with artifacts.write_model(path.parent) as temporary:
                shutil.copyfile(artifacts.root / copy, temporary / path.name)
            return True
    return False


def remove_corrupt_stages(artifacts: ArtifactDirectory, missing: Mapping[str, Artifact]) -> None:
    """Remove each finished stage that has a missing or corrupt file, so that it is trained again."""
    names = [name for name in artifacts.read_record() if not is_checkpoint_file(name)]
    done_stages = find_done_stages(names)
    stage_names = [name for name in names if split_stage(name)[0] in done_stages]
    corrupt = [*missing, *artifacts.find_changed_files(stage_names, allow_edits=True)]
    for stage in sorted(done_stages & {split_stage(name)[0] for name in corrupt}):
        print_notice(f"{artifacts.root / stage} has a missing or corrupt file, so it is trained again.")
        artifacts.remove(artifacts.root / stage / STAGE_DONE_FILE)
        artifacts.remove(artifacts.root / stage)

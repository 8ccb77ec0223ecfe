"""Stands where llama.cpp's converters would, takes their arguments, and copies a prepared file."""

import argparse
import json
import shutil
import sys
from pathlib import Path

import conversion  # beside it, as in the real tree
import sentencepiece

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--outfile", required=True)
parser.add_argument("--outtype", choices=["f32", "f16", "bf16", "q8_0"])
parser.add_argument("--vocab-only", action="store_true")
parser.add_argument("--mmproj", action="store_true")
arguments = parser.parse_args()
(architecture,) = json.loads((arguments.folder / "config.json").read_text())["architectures"]
if architecture not in (conversion.TOWERS if arguments.mmproj else conversion.KNOWN):
    sys.exit(f"ERROR:hf-to-gguf:Model {architecture} is not supported")
if not arguments.vocab_only:
    tree = Path(__file__).parent
    shutil.copytree(arguments.folder, tree / "given", dirs_exist_ok=True)
    (tree / "sentencepiece.txt").write_text(sentencepiece.__file__)
    shutil.copyfile(
        tree / ("mmproj-prepared.gguf" if arguments.mmproj else "prepared.gguf"), arguments.outfile
    )

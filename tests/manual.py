"""Extract and run the code examples in the README and docs/."""

import re
import shlex
from pathlib import Path

from capt_ray.cli import run_command

ROOT = Path(__file__).parent.parent


def find_code_blocks(markdown):
    """Return (language, code) for each `sh`, `shell` or `python` block in `markdown`."""
    return re.findall(r"^```(sh|shell|python)\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)


def parse_commands(code):
    """Return the argument list of each `capt-ray` command in the shell script `code`."""
    command_lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [tokens[1:] for tokens in command_lines if tokens[:1] == ["capt-ray"]]


def run_examples(pages, encoder_path, causal_model_path):
    """Run the examples in `pages` in order, with local models instead of the Hugging Face ids.

    `shell` blocks and `sh` blocks that contain a URL are skipped, because their inputs are not available.
    """
    for page in pages:
        markdown = (ROOT / page).read_text().replace("sentence-transformers/all-MiniLM-L6-v2", encoder_path)
        markdown = re.sub(r"HuggingFaceTB/[\w-]+", causal_model_path, markdown)
        for language, code in find_code_blocks(markdown):
            if language == "python":
                exec(code, {})
            elif language == "sh" and "https://" not in code:
                for arguments in parse_commands(code):
                    assert run_command(arguments) == 0, arguments


def read_example_file(file_name):
    """Return the code block of docs/extending.md whose first line is a comment with `file_name`."""
    code_blocks = find_code_blocks((ROOT / "docs/extending.md").read_text())
    return next(code for _, code in code_blocks if code.startswith(f"# {file_name}\n"))

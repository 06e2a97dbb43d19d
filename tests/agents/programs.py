"""The real Codex CLI and Claude Code, each with an empty home and the manual's settings."""

import os
import subprocess
from pathlib import Path

from kvferry.gateway.api.messages.adapter import MessagesAdapter
from kvferry.gateway.api.responses.adapter import ResponsesAdapter
from tests.agents.manual import ADDRESS, blocks, exports

BIN = Path(__file__).parents[2] / ".venv-agents" / "bin"


class Agent:
    def __init__(self, folder, address=ADDRESS, knows_context=True):
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        self._environment = {"HOME": str(self.home), "PATH": os.environ["PATH"]}
        self._environment |= self._configure(address, knows_context)

    def run(self, task, resume=False):
        """Gives the finished process, whose output is the agent's last message."""
        program, *arguments = self._command(resume)
        result = subprocess.run(
            [BIN / program, *arguments],
            input=task,
            cwd=self.project,
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=200,
            check=False,
        )
        print(result.stdout[-3000:], result.stderr[-3000:])
        return result


class Codex(Agent):
    adapter = ResponsesAdapter
    limit = "max_output_tokens"

    @staticmethod
    def shell(command):
        return "exec_command", {"cmd": command}

    @staticmethod
    def view(image):
        return "view_image", {"path": str(image)}

    def _configure(self, address, knows_context):
        lines = blocks("Codex", "toml")[0].replace(ADDRESS, address).splitlines()
        kept = [line for line in lines if knows_context or "model_context_window" not in line]
        (self.home / ".codex").mkdir()
        (self.home / ".codex" / "config.toml").write_text("\n".join(kept))
        return exports("Codex")

    def _command(self, resume):
        return ["codex", "exec", "--skip-git-repo-check", *["resume", "--last"] * resume, "-"]


class ClaudeCode(Agent):
    adapter = MessagesAdapter
    limit = "max_tokens"

    @staticmethod
    def shell(command):
        return "Bash", {"command": command}

    @staticmethod
    def view(image):
        return "Read", {"file_path": str(image)}

    def _configure(self, address, knows_context):
        variables = exports("Claude Code")
        if not knows_context:
            del variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
        return {name: value.replace(ADDRESS, address) for name, value in variables.items()}

    def _command(self, resume):
        return ["claude", "--print", *["--continue"] * resume]

"""Arguments as users type them, the help, shell completion and the generated reference."""

import sys

import pytest

from tests.support.cli import REPOSITORY
from trainready.cli import app, main
from trainready.cli.subcommand import passed_on
from trainready.core.errors import BadInput, Command, hint_text


def parse(name, *arguments):
    return app.load_command(name).make_context(name, list(arguments))


def test_the_reference_pages_are_current(user):
    user.run("--check", command=[sys.executable, str(REPOSITORY / "ci/cli_reference.py")])


def test_every_command_module_is_listed_and_has_help(capsys):
    modules = {path.stem for path in (REPOSITORY / "src/trainready/cli/commands").glob("[a-z]*.py")}
    assert modules == set(app.SUMMARIES)
    for name in modules:
        assert app.run([name, "-h"]) == 0
        assert capsys.readouterr().out.startswith(f"Usage: trainready {name} ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--output", "--dry-run"], "`--output` needs a value"),
        (["install", "--venv", "-y"], "`--venv` needs a value"),
        (["plan", "--for", "H100", "--machine=m.json"], "`--machine` cannot be combined with `--for`"),
        (["matrix", "--format", "junit", "--json"], "`--json` cannot be combined with `--format`"),
        (["install", "--forc"], "there is no option --forc"),
        (["export"], "DIR is missing"),
        (["plan", "--backend", "cdua"], "`--backend`: 'cdua' is not one of 'auto', "),
        (["lock", "-yo", "--json"], "`-o` needs a value"),
        (["lock", "-yq"], "there is no option -yq"),
        (["rollback", "x"], "'x' is not the number of an environment"),
        (["list", "extra"], "unexpected argument `extra`"),
        (["chat", "my-run", "two", "words"], "`words`; the usage is `chat MODEL [PROMPT] [OPTIONS]`"),
    ],
)
def test_a_usage_error_names_the_commands_help(arguments, message):
    with pytest.raises(BadInput) as caught:
        parse(*arguments)
    assert message in caught.value.message
    assert f"`trainready {arguments[0]} --help`" in caught.value.hint


@pytest.mark.parametrize("arguments", [["-y", "-o", "x.toml"], ["-yo", "x.toml"], ["-yox.toml"]])
def test_short_options_can_be_joined(arguments):
    assert parse("lock", *arguments).params == parse("lock", "--yes", "--output=x.toml").params


def test_no_arguments_print_the_help_as_an_error(capsys):
    with pytest.raises(BadInput, match="no command"):
        app.run([])
    printed = capsys.readouterr()
    assert "Train and use models:" in printed.err and not printed.out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--json", "plan"], "`--json` must come after `plan`"),
        (["-V"], "there is no option -V"),
        (["sft"], "did you mean `train`?"),
        (["--show-completion"], "needs a shell"),
        (["add", "-r", "requirements.txt"], "`trainready run -- pip install -r PATH`"),
    ],
)
def test_a_habit_from_another_tool_gets_the_right_command(arguments, expected):
    with pytest.raises(BadInput) as caught:
        app.run(arguments)
    assert expected in f"{caught.value.message} {caught.value.hint}"


@pytest.mark.parametrize(
    ("shell", "registration"),
    [
        ("bash", "complete -o default"),
        ("zsh", "compdef"),
        ("fish", "complete --command trainready"),
        ("powershell", "Register-ArgumentCompleter"),
    ],
)
def test_the_completion_script_is_for_the_shell_that_was_named(capsys, shell, registration):
    assert app.run(["--show-completion", shell]) == 0
    assert registration in capsys.readouterr().out


@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_run_leaves_the_programs_options_alone(dashes):
    program = ("python", "--name", "x", "--", "--help")
    assert parse("run", "--name", "RL", *dashes, *program).params == {"name": "rl", "argv": program}


def test_an_agents_arguments_are_not_taken_for_the_model():
    context = parse("start", "Claude", "--context", "32k", "--", "fix it", "--json")
    assert passed_on(context) == ["fix it", "--json"]
    assert context.params["model_name"] is None and not context.params["as_json"]
    assert (context.params["agent_name"], context.params["context_length"]) == ("claude", 32768)


@pytest.mark.parametrize("prompt", ["Hello", "- first item", "-5"])
def test_a_prompt_may_follow_a_flag_and_start_with_a_dash(prompt):
    params = parse("chat", "model.gguf", "--system", "- be brief", prompt).params
    assert (params["system"], params["prompt"]) == ("- be brief", prompt)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ro", ["rollback"]), ("doctor --f", ["--fix"]), ("train --method q", ["qlora"])],
)
def test_the_shell_gets_completions(user, typed, offered):
    variables = {"COMP_WORDS": f"trainready {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert user.run(_TRAINREADY_COMPLETE="complete_bash", **variables).stdout.split() == offered


@pytest.mark.linux
def test_a_suggested_command_is_quoted_and_names_the_environment():
    hint = ("try ", Command("run", "--", "sh", "my file; ls"), " or ", Command("list"))
    assert hint_text(hint, "rl") == "try `trainready run --name rl -- sh 'my file; ls'` or `trainready list`"


def test_one_commands_environment_does_not_leak_into_the_next(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRAINREADY_HOME", str(tmp_path))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["rollback", "--name", "rl"]) == 1
    assert "`trainready doctor --name rl --fix`" in capsys.readouterr().err
    assert main(["rollback"]) == 1
    assert "`trainready doctor --fix`" in capsys.readouterr().err


@pytest.mark.parametrize("variables", [{"FORCE_COLOR": "1", "TERM": "xterm"}, {"FORCE_COLOR": None}])
def test_colour_follows_the_stream_and_text_is_never_markup(user, variables):
    stderr = user.run("[red]x[/red]", status=2, NO_COLOR=None, **variables).stderr
    assert "there is no command `[red]x[/red]`" in stderr
    assert ("\x1b[" in stderr) == bool(variables["FORCE_COLOR"])


def test_completion_is_printed_and_never_installed(capsys):
    assert app.run(["--help"]) == 0
    assert "--show-completion" in capsys.readouterr().out
    with pytest.raises(BadInput, match="--install-completion"):
        app.run(["--install-completion"])

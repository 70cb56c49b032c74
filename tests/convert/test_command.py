"""Files as people save them, what is refused, and what the command must never do."""

import subprocess
import sys
from pathlib import Path

import pytest

from fstep.convert import shell
from tests.convert.theirs import AXOLOTL, CHATS, LLAMA_FACTORY, SWIFT, TORCHTUNE, TRL, convert, save
from tests.runs import fstep

SECRET = "hf_" + "a1B2" * 9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AXOLOTL + "rl: ebft", "fstep does not have the method ebft, which rl asks for"),
        (AXOLOTL + "optimizer: adafactor", "the optimizer adafactor"),
        (LLAMA_FACTORY + "use_galore: true", "GaLore"),
        (LLAMA_FACTORY.replace("menus", "clips"), "video or audio"),
        (TORCHTUNE + CHATS + "quantizer: {groupsize: 8}", "quantization-aware training"),
        (f"swift sft {SWIFT} --task_type embedding", "the method embedding"),
        (f"python xpo.py {TRL}", "the method xpo"),
        (f"trl dpo {TRL} --loss_type sigmoid hinge", "sigmoid + hinge"),
        (LLAMA_FACTORY + "stage: ppo", "fstep init ppo"),
        (LLAMA_FACTORY.replace("menus", "menu"), "Did you mean menus?"),
        (LLAMA_FACTORY + "dataset_dir: elsewhere", "no elsewhere/dataset_info.json"),
        (LLAMA_FACTORY.replace("do_train", "do_predict"), "it trains nothing"),
        (AXOLOTL + "micro_batch_size: many", "micro_batch_size is 'many', and must be a whole number"),
        (AXOLOTL + "micro_batch_size: 0", "must be at least 1"),
        (AXOLOTL + "num_epochs: .inf", "num_epochs is inf"),
        (AXOLOTL + "learning_rate: 2", "repeats the key learning_rate"),
        (AXOLOTL.replace("learning_rate", "rate"), "it gives no learning_rate"),
        (f"trl grpo {TRL} --num_generations 3", "Check --gpus"),
        ("colour: blue", "Say it with --from"),
        (f"swift sft {SWIFT}\n  --max_steps 3", "End the line above it with a backslash"),
        (f"swift sft {SWIFT} --system 'open", "the quote on line 1 is never closed"),
        (f"swift sft {SWIFT}\nswift sft {SWIFT}", "starts training more than once"),
        ("swift infer --model a/b", "no command that starts training"),
        ("a=xx\n" + "a=$a$a\n" * 60 + f"swift sft {SWIFT}", "stands for over"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(text, message, capsys):
    assert fstep("convert", save(text), "ours.toml") == 2
    assert message in capsys.readouterr().err
    assert not Path("ours.toml").exists()


def test_it_never_overwrites_a_file(capsys):
    Path("ours.toml").write_text("mine")
    assert fstep("convert", save(AXOLOTL), "ours.toml") == 2
    assert "File exists" in capsys.readouterr().err
    assert Path("ours.toml").read_text() == "mine"


def test_from_decides_whose_config_it_is():
    ours, _ = convert(LLAMA_FACTORY.replace("template: default", ""), "--from", "llamafactory")
    assert ours["data.path.path"] == "data/menus.jsonl"


@pytest.mark.parametrize(
    "text",
    [
        f"touch ran; swift sft {SWIFT} --output_dir $(touch ran) --system `touch ran`",
        AXOLOTL + "output_dir: !!python/object/apply:os.system [touch ran]",
        TORCHTUNE + CHATS + """output_dir: ${eval:'open("ran", "w")'}""",
    ],
)
def test_nothing_in_a_config_is_run(text):
    status = fstep("convert", save(text), "ours.toml")
    assert not Path("ran").exists()
    assert status == 2 or "fstep expands neither" in Path("ours.toml").read_text()


@pytest.mark.parametrize(
    "text",
    [
        AXOLOTL + f"hub_token: {SECRET}\nodd_key: {SECRET}",
        AXOLOTL.replace("chats.jsonl", f"'https://me:{SECRET[3:]}@example.org/a.jsonl'"),
        f"HF_TOKEN={SECRET} swift sft {SWIFT} --hub_token $HF_TOKEN --output_dir out/$HF_TOKEN",
        f"trl sft {TRL} --learning_rate {SECRET}",
    ],
)
def test_no_secret_is_copied_or_shown(text, capsys):
    fstep("convert", save(text), "ours.toml")
    written = "".join(path.read_text() for path in Path().glob("ours.toml"))
    assert SECRET[3:] not in written + "".join(capsys.readouterr())


def test_the_users_text_stays_text(capsys):
    ours, _ = convert(AXOLOTL + r'output_dir: "a\"\n[x]\e\\é\x7f"' + "\n" + r'"new\nseed = 3\e[2J": 1')
    assert ours["output"] == 'a"\n[x]\x1b\\é\x7f'
    assert "seed" not in ours
    assert "\x1b" not in capsys.readouterr().err


def test_a_name_that_looks_like_a_number_stays_as_it_is_written():
    assert convert(f"swift sft {SWIFT} --output_dir 1e5")[0]["output"] == "1e5"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [AXOLOTL + "max_steps: 3\n", f"swift sft {SWIFT} \\ \n\t--max_steps=3\n"])
def test_a_file_from_windows_is_read(text, encoding):
    path = save(text)
    path.write_text(text, encoding, newline="\r\n")
    assert fstep("convert", path, "ours.toml") == 0
    assert "steps = 3 " in Path("ours.toml").read_text()


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ('a b#c \'d e\' "f\\"" g\\ h # rest', ["a", "b#c", "d e", 'f"', "g h"]),
        ("x=3; a $x ${x}0 '$x' \"$x\" $y ${y:-4}", ["a", "3", "30", "$x", "3", "$y", "4"]),
        ("export x=3\na $((x * 4 + 1)) $(expr 7 / $x) $((1 / 0))", ["a", "13", "2", "$((1 / 0))"]),
        ("a $((4294967296 * 4294967296))", ["a", "$((4294967296 * 4294967296))"]),
        ("a 'b\nc' > log", ["a", "b\nc"]),
        ("x=1\nx=2 a $x", ["a", "1"]),
    ],
)
def test_a_command_has_the_words_that_a_shell_would_give_it(script, words):
    assert [command.words for command in shell.commands(script)] == [words]


@pytest.mark.full
def test_it_imports_no_torch():
    code = "import sys; from fstep.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "convert", save(AXOLOTL), "ours.toml"], check=True)

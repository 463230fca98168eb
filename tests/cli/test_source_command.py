import re

from commands import run_here
from model_files import CORPUS

from texeltwin.accelerated.kernels.glslang import compile_glsl

MODEL = CORPUS / "vulkan-dynamic_conv/model.pt2"


def test_it_lists_the_dispatches_and_prints_a_whole_shader(capsys):
    assert run_here("source", MODEL) == 0
    (number,) = re.findall(r"(?m)^\W*(\d+)\b.*conv_depthwise\.comp", capsys.readouterr().out)
    assert run_here("source", MODEL, number) == 0
    text = capsys.readouterr().out
    assert '#line 1 "conv_depthwise.comp"' in text
    assert "x_Texel x_read(" in text  # No file declares it.
    assert compile_glsl(text)


def test_a_dispatch_that_does_not_exist_is_refused(capsys):
    assert run_here("source", MODEL, 1000) == 2
    assert "dispatches, counted from 0" in capsys.readouterr().err

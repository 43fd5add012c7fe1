"""The public API has one name, position, default and type for each concept, and documents them."""

import dataclasses
import inspect
import re
import typing
from collections import defaultdict

import pytest
import slideaug
from program import run_program
from slideaug import AugmentedBags, Backend, Client, Engine, Prefetcher, Stylize, Tls
from slideaug._keywords import BagKeywords, TileKeywords

AlbumentationsStylize = pytest.importorskip("slideaug.albumentations").Stylize

# Keyword-only parameters appear in this order wherever they occur.
KEYWORD_ORDER = [
    *("p", "seed", "key", "epoch", "view", "views", "alpha", "content_size", "styles"),
    *("reference", "field", "mask", "lengths"),
]
# Pairs of a callable and a parameter whose default or type differs from the others of that name.
EXCEPTIONS = {
    ("generate_views", "seed"): "a prediction must be reproducible by default",
    ("Backend.embed_slide", "views"): "a bag's default views are those of its model",
    ("Engine", "styles"): "a path, like `serve --styles`",
    ("Stylize", "client"): "optional, because views need no model",
    ("Tls", "key"): "a file, like `--tls-key`",
    ("Tls", "name"): "a host name, like `--tls-name`",
    ("AugmentedBags.set_epoch", "epoch"): "required",
    ("Prefetcher.set_epoch", "epoch"): "required",
}
# Keywords whose flag is not the same word, or its singular. None means that there is no flag.
FLAGS = {
    "p": None,
    "style_model": "model",
    "models_directory": "models",
    "address": "server",
    "token": "token-file",
    "shared_memory": "no-shared-memory",
    "connections": None,
}


def list_public_callables():
    """Yields the functions, the classes, and the methods and properties that slideaug defines."""
    for name in [*slideaug.__all__, "Whitening"]:
        yield (value := getattr(slideaug, name))
        for member_name in vars(value) if inspect.isclass(value) else ():
            member = getattr(value, member_name)
            is_method = inspect.isroutine(member) or isinstance(member, property)
            if is_method and not member_name.startswith("_"):
                yield member
    yield AlbumentationsStylize


def get_parameters(function):
    if isinstance(function, property):
        return {}
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if name != "self"}


def is_result_type(value):
    return dataclasses.is_dataclass(value) and value is not Tls


def test_every_parameter_is_annotated_and_documented():
    for function in list_public_callables():
        docstring = inspect.getdoc(function)
        assert docstring, function
        for name, parameter in get_parameters(function).items():
            assert parameter.annotation is not parameter.empty, (function, name)
            assert re.search(rf"(?m)`{name}[`(]|^    {name}: ", docstring), (function, name)


def test_one_name_has_one_default_type_and_position():
    definitions = defaultdict(set)
    for function in list_public_callables():
        parameters = {} if is_result_type(function) else get_parameters(function)
        names = [name for name in parameters if name in KEYWORD_ORDER]
        assert names == sorted(names, key=KEYWORD_ORDER.index), function
        for name, parameter in parameters.items():
            if name != "options" and (function.__qualname__, name) not in EXCEPTIONS:
                definitions[name].add((repr(parameter.default), str(parameter.annotation)))
    assert {name: found for name, found in definitions.items() if len(found) > 1} == {}


def test_backend_is_the_parameter_client_after_the_data():
    for function in list_public_callables():
        for index, (name, parameter) in enumerate(get_parameters(function).items()):
            if "Backend" in str(parameter.annotation):
                assert name == "client" and index <= 1, function


@pytest.mark.parametrize(
    ("keywords", "method", "reserved_names"),
    [
        (BagKeywords, Backend.augment_bag, {"bag", "p", "seed", "key", "epoch", "out"}),
        (TileKeywords, Backend.stylize_tiles, {"tiles", "seed", "key"}),
    ],
)
def test_wrappers_forward_every_other_keyword(keywords, method, reserved_names):
    hints = typing.get_type_hints(method)
    expected = {name: hints[name] for name in get_parameters(method) if name not in reserved_names}
    assert typing.get_type_hints(keywords) == expected


@pytest.mark.parametrize(
    ("function", "command", "prefix"),
    [
        (Backend.augment_bag, "augment", ""),
        (Backend.stylize_tiles, "stylize", ""),
        (Backend.embed_slide, "extract", ""),
        (Engine, "serve", ""),
        (Client, "augment", ""),
        (Tls, "augment", "tls-"),
    ],
)
def test_keywords_are_named_as_flags(function, command, prefix):
    flags = set(re.findall(r"--([a-z-]+)", run_program(command, "--help")))
    for name in get_parameters(function).keys() - {"bag", "tiles", "slide"}:
        if (flag := FLAGS.get(name, prefix + name.replace("_", "-"))) is not None:
            assert {flag, flag.removesuffix("s")} & flags, name


@pytest.mark.parametrize(
    ("create_wrapper", "keyword", "expected_suggestion"),
    [
        (lambda **options: Prefetcher([], Client(), **options), "view", "views"),
        (lambda **options: Prefetcher([], Client(), **options), "length", "lengths"),
        (lambda **options: AugmentedBags([], Client(), **options), "strenght", "strength"),
        (lambda **options: AugmentedBags([], Client(), **options), "alpha", None),
        (lambda **options: slideaug.generate_views([], Client(), **options), "p", None),
        (Stylize, "views", "view"),
        (AlbumentationsStylize, "views", "view"),
        (AlbumentationsStylize, "always_apply", None),
    ],
)
def test_unknown_keyword_is_rejected_at_construction(create_wrapper, keyword, expected_suggestion):
    suffix = rf"; did you mean '{expected_suggestion}'\?" if expected_suggestion else ""
    with pytest.raises(TypeError, match=rf"got \['{keyword}'\]{suffix}$"):
        create_wrapper(**{keyword: 1})


@pytest.mark.parametrize("transform_type", [Stylize, AlbumentationsStylize])
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"view": "stian"}, "view must be one of"),
        ({"view": ["stain", "hsv"]}, "view must be one string"),
        ({"view": "stain", "alpha": 0.5}, "alpha can be used only"),
        ({"view": "stain", "model": "tiles"}, "model applies only"),
        ({"view": "stain", "output_size": -1}, "output size must be"),
        ({"model": "missing"}, "missing"),
    ],
)
def test_inapplicable_option_is_rejected_at_construction(transform_type, options, expected_message):
    with pytest.raises((slideaug.Error, TypeError), match=expected_message):
        transform_type(p=0, **options)

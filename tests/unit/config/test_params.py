"""Params are accepted in the spellings that people type, and bad ones are refused by name."""

import pytest

from cotenant.benchmark.plan.settings import chosen_by_user, default_params, resolve_params
from cotenant.common.errors import InputError
from tests.support.builders import plan


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"concurency": [2]}, "'concurency'.*'concurrency'"),
        ({"model": "smolm2"}, "'smolm2'.*'smollm2-135m'"),
        ({"suite": "quik"}, "the nearest is 'quick'"),
        ({"engine": "llama.cpp"}, "the nearest is 'llamacpp'"),
        ({"site": "exmaple"}, "the nearest is 'example'"),
        ({"tenants": 0}, "tenants: .*greater .* 1"),
        ({"tenants": 10**9}, "tenants: .*less .* 32"),
        ({"tenants": True}, "expected a whole number"),
        ({"trials": 1.5}, "trials: .*integer"),
        ({"concurrency": []}, "concurrency: .*at least 1"),
        ({"concurrency": [2, 2]}, "2 is listed twice"),
        ({"concurrency": "1,024"}, "may be one number or several"),
        ({"share": [1e308, 1e308]}, "adds up to inf"),
        ({"concurrency": [1]}, "the lowest valid level is 2"),
        ({"share": 0.6}, r"0.6 \+ 0.6 adds up to 1.2"),
        ({"share": [0.7, 0.4]}, "adds up to 1.1"),
        ({"share": [0.2, 0.2, 0.2], "tenants": 2}, "3 listed, but tenants is 2"),
        ({"share": 0}, "a number above 0"),
        ({"share": float("nan")}, "a number above 0"),
        ({"share": "half"}, "a number above 0"),
        ({"share": "0,5"}, "a number above 0"),
        ({"share": 0.007}, "114 MiB.*weights.* 140 MiB"),
        ({"input_tokens": 9000}, "9144.*smollm2-135m.* 8192"),
        ({"trials": 20, "duration_s": 3600}, "the limit is 43200 s"),
        ({"concurrency": [600]}, "at most 256 .* 300"),
        ({"trials": 1, "Trials": 2}, "'trials' is given twice"),
    ],
)
def test_a_bad_param_is_refused_with_its_cause(given, message):
    with pytest.raises(InputError, match=message):
        plan(**given)


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ({"Input-Tokens": "20"}, {"input_tokens": 20}),
        ({"concurrency": 4}, {"concurrency": [4]}),
        ({"concurrency": "2; 8"}, {"concurrency": [2, 8]}),
        ({"share": "0.75, 0.25"}, {"share": [0.75, 0.25]}),
        ({"share": "0.25"}, {"share": 0.25}),
        ({"model": "SmolLM2-135M"}, {"model": "smollm2-135m"}),
    ],
)
def test_other_spellings_give_the_same_settings(given, clean):
    assert plan(**given).params == plan(**clean).params


def test_a_list_of_shares_sets_the_number_of_tenants():
    tenants = plan(share="0.5,0.25,0.25", concurrency=[3]).tenants
    assert [tenant.share for tenant in tenants] == [0.5, 0.25, 0.25]


def test_a_given_param_beats_the_suite_even_if_it_equals_the_default(catalogue):
    defaults = default_params(catalogue).model_dump()
    conf = defaults | {"site": "example", "suite": "thorough"}
    params = resolve_params(catalogue, None, chosen_by_user(conf, defaults))
    assert (params.trials, params.duration_s) == (1, defaults["duration_s"])

import math

import pytest

from charm_gpusched import ConfigError, PlacementGroup, Resources, requires

GIB = 2**30


@pytest.mark.parametrize("size", ["8G", "8 GB", "8gib", " 8 GiB ", "8192M", 8 * GIB, str(8 * GIB)])
def test_sizes_as_people_type_them(size):
    assert Resources(memory=size) == Resources(memory=8 * GIB)


def test_a_fractional_size():
    assert repr(Resources(gpu_memory="1.5GiB")) == "Resources(gpu_memory='1.5GiB')"


@pytest.mark.parametrize(
    "keywords",
    [
        *({"gpus": bad} for bad in (-1, 1.5, math.nan, math.inf, "2", True)),
        *({"cpus": bad} for bad in (-1, 0, math.nan)),
        *({"memory": bad} for bad in (-1, 0, math.nan, "lots", "8 GG", "1,5G", "")),
        {"device": 1.0},
        {"gpus": 0, "gpu_memory": "1G"},
    ],
)
def test_bad_amounts_name_their_field(keywords):
    with pytest.raises(ConfigError, match=list(keywords)[-1]):
        Resources(**keywords)


def test_bad_groups():
    for bundles in [], Resources(), [{"gpus": 1}]:
        with pytest.raises(ConfigError, match="list of one or more Resources"):
            PlacementGroup(bundles)
    with pytest.raises(ConfigError, match="Did you mean 'STRICT_PACK'"):
        PlacementGroup([Resources()], "strictpack")


def test_misuses_of_requires():
    with pytest.raises(ConfigError, match="Did you mean 'gpus'"):
        requires(gpu=1)
    with pytest.raises(ConfigError, match="needs its parentheses"):
        requires(lambda item: item)(5)

"""Which of a campaign's cases are large, and which are built as `tt.compile` would build them."""

from typing import NamedTuple

SIZES = ("all", "small", "large")
DATA = ("all", "ordinary")
# Of this many cases, one is large and one is a small release build. Each costs as much as ten to
# thirty ordinary ones, so together they take about a third of the time.
_PERIOD = 89


class Tier(NamedTuple):
    large: bool = False
    # Every kernel is specialized, the backend chooses its own tiles, and nothing is poisoned.
    release: bool = False


def tier_of(number: int, sizes: str, has_release: bool) -> tuple[Tier, int]:
    """A case's tier, and how many cases of that tier come before it.

    Both depend on the number alone, so that a seed repeats. The period is prime, so that workers
    and shards that take every n-th case all get their share. A backend with only one kind of
    build gets large cases in place of the release builds.
    """
    count, place = (number, _PERIOD - 1) if sizes == "large" else divmod(number, _PERIOD)
    if sizes == "small" or place not in (_PERIOD // 2, _PERIOD - 1):
        return Tier(), number
    if not has_release:
        return Tier(large=True), count if sizes == "large" else 2 * count + place // (_PERIOD - 1)
    if place == _PERIOD - 1:
        return Tier(large=True, release=count % 5 in (1, 3)), count
    return Tier(release=True), count

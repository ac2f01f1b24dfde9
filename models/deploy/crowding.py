"""How many detections an image may have."""

import math

COCO_LIMIT = 100
MAX_DETECTIONS = 10_000


def limit_for(objects: int) -> int | None:
    """Return a limit with room for that many objects and as many mistakes, if COCO's has none."""
    if objects <= COCO_LIMIT:
        return None
    return min(math.ceil(2 * objects / COCO_LIMIT) * COCO_LIMIT, MAX_DETECTIONS)


def describe(objects: int, limit: int) -> str | None:
    """Say what `limit` means for a data set, unless it is COCO's or more and that suffices."""
    start = f"The most crowded image has {objects:,} objects"
    if limit < objects:
        return f"{start}, and only {limit:,} detections are allowed. Raise --max-detections."
    if objects > COCO_LIMIT:
        return (
            f"{start}, so {limit:,} detections are allowed in each. For COCO's own rule, pass "
            f"--max-detections {COCO_LIMIT}."
        )
    return None

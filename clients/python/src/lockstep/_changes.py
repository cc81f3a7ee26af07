"""The change feed.

A named feed never moves past a page that the caller has not finished with. After a crash, a consumer may see
changes again, and misses none.
"""

import math
import time
from typing import Any

from ._calls import Emit, Retries, Send, Steps, call
from ._definitions import as_dict
from ._errors import LockstepError, NotFound
from ._handles import TableHandle
from ._results import Changes
from .v1 import lockstep_pb2 as pb

_FOLLOW_SECONDS = 30
# Recording a place is a replicated write, so a busy consumer does it only this often.
_RECORD_SECONDS = 1


def changes(
    table: TableHandle, since: str | None = None, *, follow: bool = False, feed: str | None = None, limit: int | None = None
) -> Steps[None]:
    """Pages of up to `limit` changes, from a token or a snapshot's name to the present; with `follow`, for ever.

    A page may be empty. The named `feed` is moved past a page only once the next is asked for. Without `since`, the
    pages begin at the place of `feed` if that exists, and else at an empty table.
    """
    is_recorded = False
    if since is None and feed is not None:
        try:
            since, is_recorded = (yield from get_feed(table, feed))["since"], True
        except NotFound:
            pass
    more, recorded_at = None, -math.inf
    while True:
        is_done = more is False and not follow
        is_due = is_done or time.monotonic() - recorded_at >= _RECORD_SECONDS
        if feed is not None and since is not None and is_due and not is_recorded:
            yield from set_feed(table, feed, since)
            is_recorded, recorded_at = True, time.monotonic()
        if is_done:
            return
        wait = 0 if more is not False else _FOLLOW_SECONDS if feed is None or is_recorded else _RECORD_SECONDS
        page = yield from _page(table, pb.ChangesRequest(table=table.name, since=since, limit=limit, wait_seconds=wait))
        # An empty page moves no feed, so that an idle table stays idle.
        is_recorded &= not page and not more
        since, more = page.next, page.more
        yield Emit(page)


def _page(table: TableHandle, request: pb.ChangesRequest) -> Steps[Changes]:
    """Unlike with `call`, patience counts from the first failure, since a wait may have used all of it up."""
    retries = None
    while True:
        node = table._nodes.current
        try:
            return Changes((yield Send(node, "Changes", request)))
        except LockstepError as error:
            retries = retries or Retries(table._nodes)
            yield from retries.after(error, node)


def set_feed(table: TableHandle, name: str, since: str | None = None) -> Steps[dict[str, Any]]:
    """Records a consumer's place, by default the present, and keeps the table's history from there on."""
    return as_dict((yield from call(table._nodes, "SetFeed", pb.SetFeedRequest(table=table.name, name=name, since=since))).feed)


def get_feed(table: TableHandle, name: str) -> Steps[dict[str, Any]]:
    """A consumer's place as "since", and how far behind it is as "lag_entries"."""
    return as_dict((yield from call(table._nodes, "GetFeed", pb.GetFeedRequest(table=table.name, name=name))).feed)


def feeds(table: TableHandle) -> Steps[list[dict[str, Any]]]:
    return [as_dict(feed) for feed in (yield from call(table._nodes, "ListFeeds", pb.ListFeedsRequest(table=table.name))).feeds]


def drop_feed(table: TableHandle, name: str) -> Steps[None]:
    """Forgets a consumer, and releases the history that it held."""
    yield from call(table._nodes, "DropFeed", pb.DropFeedRequest(table=table.name, name=name), removes=True)

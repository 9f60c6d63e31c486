"""Where the program is: its call stack, noted cheaply and without keeping a frame."""

from __future__ import annotations

import linecache
from itertools import islice
from threading import get_ident
from types import CodeType, FrameType, TracebackType

from gradsan._model.sites import Site, Spot
from gradsan._ownership.code import RELAY_MARK, is_hidden, is_library, is_module_forward

_DEEPEST = 160  # numbers in a key: two for each frame
_MOST_SITES = 50_000  # recursion, and code that is compiled on the fly, make new ones without end


class Sites:
    def __init__(self, floor: FrameType | None) -> None:
        """Stacks end above `floor`: what called the watched program is not part of it."""
        self._floor = id(floor)
        self._hidden: set[int] = set()  # the ids of code objects; the floor's is in neither set
        self._shown: set[int] = set()
        self._codes: dict[int, CodeType] = {}  # keeps the ids in use valid
        self._floor_code = floor.f_code if floor else None
        self._spots: dict[tuple[object, ...], Spot] = {}
        self._by_offset: dict[tuple[int, int], Spot] = {}
        self._by_key: dict[tuple[int, ...], Site] = {}
        self._by_spots: dict[tuple[Spot, ...], Site] = {}
        self._callers: dict[int, Site] = {}  # by thread: where another thread waits for it
        self.lines: dict[str, list[str]] = {}  # the user's files as they were when first seen running

    def here(self, frame: FrameType | None) -> Site:
        key: tuple[int, ...] = ()
        hidden, shown, floor_code = self._hidden, self._shown, id(self._floor_code)
        while frame is not None:
            code = id(frame.f_code)
            if code not in hidden:
                if code == floor_code and id(frame) == self._floor:
                    break
                if code in shown or self._learn(frame.f_code):
                    key += (code, frame.f_lasti)
                    if len(key) == _DEEPEST:
                        break
            frame = frame.f_back
        site = self._by_key.get(key) or self._intern(key)
        return self._with_caller(site) if self._callers else site

    def continue_from(self, caller: Site | None) -> None:
        """The running thread's stacks go on at this site of another's, until None is given."""
        if caller is None:
            self._callers.pop(get_ident(), None)
        else:
            self._callers[get_ident()] = caller

    def _with_caller(self, site: Site) -> Site:
        caller = self._callers.get(get_ident())
        if caller is None:
            return site
        spots = site.spots + caller.spots
        return self._by_spots.get(spots) or self._by_spots.setdefault(spots, Site(spots))

    def frames(self, frame: FrameType | None) -> list[FrameType]:
        """The program's own running frames, the innermost first."""
        found = []
        while frame is not None and not self._is_floor(frame):
            if not is_hidden(frame.f_code):
                found.append(frame)
            frame = frame.f_back
        return found

    def has_seen(self, file: str, line: int) -> bool:
        """Whether a torch operation was ever noted on that line."""
        return any(spot.line == line and spot.code.co_filename == file for spot in list(self._spots.values()))

    def raised_at(self, traceback: TracebackType | None) -> Site:
        key: list[int] = []
        while traceback is not None:
            code = traceback.tb_frame.f_code
            if not is_hidden(code):
                self._learn(code)
                key[:0] = (id(code), traceback.tb_lasti)
            traceback = traceback.tb_next
        return Site(self._spots_of(tuple(key[:_DEEPEST])))

    def _is_floor(self, frame: FrameType) -> bool:
        return id(frame) == self._floor and frame.f_code is self._floor_code

    def _learn(self, code: CodeType) -> bool:
        """Whether the code is shown in stacks."""
        if code.co_qualname == RELAY_MARK:
            return False  # these come and go, so their ids are not remembered
        shown, self._codes[id(code)] = not is_hidden(code), code
        if code is not self._floor_code:
            (self._shown if shown else self._hidden).add(id(code))
        if shown and code.co_filename not in self.lines and not is_library(code.co_filename):
            linecache.checkcache(code.co_filename)
            self.lines[code.co_filename] = linecache.getlines(code.co_filename)
        return shown

    def _intern(self, key: tuple[int, ...]) -> Site:
        if len(self._by_key) > _MOST_SITES:  # recursion makes stacks without end
            self._by_key.clear()
            self._by_spots.clear()
        spots = self._trimmed(self._spots_of(key))
        site = self._by_key[key] = self._by_spots.setdefault(spots, Site(spots))
        return site

    def _trimmed(self, spots: tuple[Spot, ...]) -> tuple[Spot, ...]:
        """The part of a running stack that tells one site from another."""
        return spots

    def _spots_of(self, key: tuple[int, ...]) -> tuple[Spot, ...]:
        return tuple(self._spot(code, offset) for code, offset in zip(key[::2], key[1::2], strict=True))

    def _spot(self, code_id: int, offset: int) -> Spot:
        """One call has several offsets as the interpreter specialises it, but only one position."""
        if (code_id, offset) not in self._by_offset:
            code = self._codes[code_id]
            positions = islice(code.co_positions(), max(offset, 0) // 2, None)
            line, end_line, column, end_column = next(positions, (None,) * 4)
            library = is_library(code.co_filename)
            spot = Spot(
                code,
                offset,
                line or code.co_firstlineno,
                end_line,
                column,
                end_column,
                library,
                is_module_forward(code),
            )
            self._by_offset[code_id, offset] = self._spots.setdefault(
                (code_id, line, end_line, column, end_column), spot
            )
        return self._by_offset[code_id, offset]

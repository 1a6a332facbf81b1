"""Paths that would pass for a collection's photos, and are not."""

import re

# A raw file is built like a TIFF, whose first image is only a small preview.
_RAW = """
    3fr ari arw bay cr2 cr3 crw dcr dng erf fff gpr iiq k25 kdc mef mos mrw nef nrw orf pef raf
    raw rw2 rwl sr2 srf srw x3f
"""
# Of Synology, QNAP, Windows, macOS, Linux desktops and Lightroom.
_FOLDERS = r"""
    @eaDir \#recycle @Recycle \.?@__thumb @Transcode
    \$RECYCLE\.BIN RECYCLER System\sVolume\sInformation \.recycle
    __MACOSX \.AppleDouble \.Trash(?:es|-\d+)? \.thumbnails [^/]*\.lrdata
"""
_IN_A_FOLDER = re.compile(rf"(?:^|/)(?:{'|'.join(_FOLDERS.split())})(?:/|$)", re.IGNORECASE)
_IN_A_SNAPSHOT = re.compile(r"(?:^|/)(?:[#.~]snapshot|@sharesnap|@Recently-Snapshot)(?:/|$)")
_HIDDEN = re.compile(r"(?:^|/)\.(?!\.?(?:/|$))")
_BY_SUFFIX = dict.fromkeys(_RAW.split(), "a camera's raw file") | {"thm": "a video's thumbnail"}


def lookalike(path: str) -> str | None:
    """What a path is, if it only looks like a photo or a folder of photos."""
    name = path.rpartition("/")[2]
    if name.startswith("._"):
        return "hidden"
    if _IN_A_FOLDER.search(path):
        return "thumbnails or deleted files"
    _, dot, suffix = name.rpartition(".")
    return _BY_SUFFIX.get(suffix.lower()) if dot else None


def lookalike_or_snapshot(path: str) -> str | None:
    """For a path that dfbnet came upon. A user may well choose to read from a snapshot."""
    return "a snapshot" if _IN_A_SNAPSHOT.search(path) else lookalike(path)


def reason_to_skip(path: str) -> str | None:
    """For a path inside a folder or an archive. One that the user lists may well be hidden."""
    return "hidden" if _HIDDEN.search(path) else lookalike_or_snapshot(path)

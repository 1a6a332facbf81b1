"""WebDataset's samples: neighbours in a tar file whose names agree up to the first dot."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.repairs import PNG_SIGNATURE
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.sources.table_rows import as_extra
from dfbnet.engines.terminal import as_unicode

KEY = "key"

# What a name has between its key and its suffix, as in `0001.seg.png`.
_MASK = re.compile(
    r"(?<![a-z])(mask|seg|segmentation|semantic|panoptic|instance|label|annotation|gt|depth"
    r"|disparity|normal|alpha|matte|trimap)(s|map)?(?![a-z])"
)
# In a PNG's header: where its colour type is, and those for grey and for a palette.
_COLOUR_TYPE, _ONE_CHANNEL = slice(25, 26), (b"\0", b"\3")
# A longer run of one key is no sample, but names such as `frame.0001.jpg`.
_MOST_MEMBERS, _MOST_BYTES = 32, 64 << 20


def as_samples(archive: SourceFile, members: Iterator[SourceFile]) -> Iterator[SourceFile]:
    """Gives each image its key and its `.cls` label, and skips masks.

    `members` has them all. Those with no content are not wanted, and only tell of their sample.
    """
    key, sample, held = "", list[tuple[str, SourceFile]](), 0
    try:
        for member in members:
            folder, slash, name = member.name[len(archive.name) + 1 :].rpartition("/")
            stem, _, extension = name.partition(".")
            # A hidden file, as macOS puts before each other one, ends no sample.
            own_key = folder + slash + stem if stem else key
            if own_key != key or len(sample) == _MOST_MEMBERS or held > _MOST_BYTES:
                yield from _finished(key, sample)
                key, sample, held = own_key, [], 0
            sample.append((extension.lower(), member))
            held += len(member.content) if isinstance(member.content, bytes) else 0
    except (ImageError, OSError):
        yield from _finished(key, sample)
        raise
    yield from _finished(key, sample)


def _finished(key: str, sample: list[tuple[str, SourceFile]]) -> Iterator[SourceFile]:
    photos = [end for end, item in sample if item.kind == "image" and not _MASK.search(end)]
    label = next((item.label for _, item in sample if item.label), None)
    for extension, member in sample:
        if member.content is None:
            continue
        if member.kind == "other":
            yield member
        elif photos and _is_mask(extension, member, photos):
            yield replace(member, content=Skipped("a sample's mask"))
        else:
            yield replace(member, extra=as_extra({KEY: as_unicode(key)}), label=label)


def _is_mask(extension: str, member: SourceFile, photos: list[str]) -> bool:
    if extension == "png" and {"jpg", "jpeg"} & {*photos} and isinstance(member.content, bytes):
        is_png = member.content.startswith(PNG_SIGNATURE)
        return is_png and member.content[_COLOUR_TYPE] in _ONE_CHANNEL
    return member.kind == "image" and _MASK.search(extension) is not None

"""Logs as one JSON object per line."""

import json
import logging
from datetime import UTC, datetime

_FIELDS = ("request_id", "method", "path", "status", "ms")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: getattr(record, name) for name in _FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_as_json() -> None:
    """Covers dfbnet's logs, uvicorn's, and any library's warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.getLogger().handlers = [handler]
    logging.captureWarnings(True)
    for logger in map(logging.getLogger, ("dfbnet", "uvicorn")):
        logger.handlers = []
        logger.setLevel(logging.INFO)

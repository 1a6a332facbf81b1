"""Why a request gets no answers. Each transport has its own status for these."""

from dfbnet.engines.errors import DfbnetError


class BadRequestError(DfbnetError):
    code = "bad_request"


class UnauthorisedError(DfbnetError):
    code = "unauthorised"


class UnknownModelError(DfbnetError):
    code = "unknown_model"


class TooLargeError(DfbnetError):
    code = "too_large"


class UploadTimeoutError(DfbnetError):
    code = "upload_timeout"


class ClientGoneError(DfbnetError):
    code = "client_gone"


class OverloadedError(DfbnetError):
    code = "overloaded"


class DeadlineError(DfbnetError):
    code = "deadline_exceeded"

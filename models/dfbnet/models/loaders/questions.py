"""What a model's files do not say. Questions are collected, so that the user is asked only once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dfbnet.engines.errors import DfbnetError


@dataclass(frozen=True)
class Question:
    # What is missing, and which options state it.
    text: str
    # The commonest answer, as arguments of `optimize`. Empty where none should be suggested.
    likeliest: Mapping[str, str | int | float] = field(default_factory=dict)
    # The answers of the user's own pipeline can settle it.
    is_about_preprocessing: bool = False


class UnansweredError(DfbnetError):
    def __init__(self, model: str, questions: Iterable[Question]) -> None:
        questions = list(questions)
        self.lines = [f"to give the same answers as {model!r}, dfbnet needs to know:"]
        self.lines += (f"  - {item.text}." for item in questions)
        self.likeliest = {key: value for item in questions for key, value in item.likeliest.items()}
        if not all(item.likeliest for item in questions):
            self.likeliest = {}
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.likeliest.items())
        advice = [f"Check the likeliest answers against your code: {arguments}"]
        super().__init__("\n".join(self.lines + advice * bool(arguments)))

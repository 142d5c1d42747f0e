"""Reading the final answer to a maths problem, and putting its LaTeX into a form that can be compared.

There are two sets of rules: those of the MATH benchmark (Hendrycks et al., 2021), and those of Minerva
(Lewkowycz et al., 2022), which DAPO uses. Both keep their known oddities, so that scores equal verl's.
Nothing is parsed or evaluated, and the time is linear in the length of a response.
"""

import re

BOX = "\\boxed{"
NO_ANSWER = "[INVALID]"
DAPO_TAIL = 300  # characters at the end of a response in which "Answer:" must stand
DAPO_BOX_TAIL = 100  # and in which a box must stand, if there is no "Answer:"

_WHOLE_NUMBER = r"(0|-?[1-9][0-9]*)"
#: Replaced one after another, so the order matters.
_MATH_SPELLINGS = {
    **dict.fromkeys(("\n", "\\!"), ""),
    "\\\\": "\\",
    **dict.fromkeys(("tfrac", "dfrac"), "frac"),
    **dict.fromkeys(("\\left", "\\right", "^{\\circ}", "^\\circ", "\\$"), ""),
}
_MATH_NUMBERS = {"\\\\%": "", "\\%": "", " .": " 0.", "{.": "{0."}
_MINERVA_WORDS = (
    "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits cents "
    "degrees cm gm pounds meters meals edges students childrentickets multiples"
)
_MINERVA_SPELLINGS = {
    **dict.fromkeys(("an ", "a "), ""),
    ".$": "$",
    **dict.fromkeys(("\\$", "\\ ", " "), ""),
    "mbox": "text",
    **dict.fromkeys((",\\text{and}", "\\text{and}"), ","),
    "\\text{m}": "\\text{}",
    **dict.fromkeys(_MINERVA_WORDS.split(), ""),
    **{f"\\text{rest}": "" for rest in ("{s}", "{.}", "{\ns}", "{}^2", "{}^3", "{\n}", "{}")},
    **dict.fromkeys(("\\mathrm{th}", "^\\circ", "^{\\circ}", "\\;", ",\\!", "{,}", '"', "\\dots"), ""),
}
_MINERVA_PATTERNS = {
    r"(?m)^[^$\n]*(\$[^$\n]*\$).*": r"\1",  # of a line with a formula, only the first formula
    **{rf"\\{command}\{{(.*?)\}}": r"\1" for command in ("text", "textbf", "overline")},
    r"\\boxed\{(.*)\}": r"\1",
    r"frac([^{])(.)": r"frac{\1}{\2}",
    r"sqrt([^{])": r"sqrt{\1}",
    r"\$": "",
}


def math_answer(response: str) -> str | None:
    """What the last box holds. A box without braces wins over any other, and ends at the next ``$``."""
    _, found, rest = response.rpartition("\\boxed ")
    return rest.partition("$")[0] if found else _box_at(response, response.rfind("\\boxed"))


def same_in_math(answer: str, truth: str) -> bool:
    """Whether two answers are equal by MATH's rules. Malformed LaTeX is equal only to the same text."""
    try:
        return _math_form(answer) == _math_form(truth)
    except ValueError:
        return answer == truth


def dapo_verdict(response: str, truth: str) -> tuple[bool, str]:
    """Whether the response is right by DAPO's rules, and the answer that was read from it."""
    stated = re.findall(r"(?i)answer\s*:\s*([^\n]+)", response[-DAPO_TAIL:])
    answer = _minerva_form(stated[-1]) if stated else NO_ANSWER
    end = response[-DAPO_BOX_TAIL:]
    if answer == NO_ANSWER and (boxed := _box_at(end, end.rfind(BOX))) is not None:
        return boxed == truth, boxed
    return answer == _minerva_form(truth), answer


def _box_at(text: str, start: int) -> str | None:
    """What the box at this position holds. None if there is no box, or it never closes."""
    if start < 0 or not text.startswith(BOX, start):
        return None
    inside, depth = text[start + len(BOX) :], 1
    for brace in re.finditer("[{}]", inside):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return inside[: brace.start()]
    return None


def _math_form(text: str) -> str:
    """Raises ``ValueError`` if the text has several units, or a command that lacks its argument."""
    text, *units = _replaced(text, _MATH_SPELLINGS).split("\\text{ ")
    if len(units) > 1:
        raise ValueError("several units")
    text = re.sub(r"\A\.", "0.", _replaced(text, _MATH_NUMBERS))
    text = re.sub(r"\A[^=]{0,2}=(?=[^=]*\Z)", "", text)  # the "x =" of an equation
    if re.search(r"\\sqrt(\\sqrt|\Z)", text):
        raise ValueError("a root of nothing")
    text = _with_braced_fractions(re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", ""))
    return re.sub(
        rf"\A{_WHOLE_NUMBER}/{_WHOLE_NUMBER}\Z", r"\\frac{\1}{\2}", "1/2" if text == "0.5" else text
    )


def _with_braced_fractions(text: str) -> str:
    r"""Write ``\frac12`` and ``\frac1{2}`` as ``\frac{1}{2}``, unless some fraction has only a numerator."""
    first, *fractions = text.split("\\frac")
    braced = [first]
    for rest in fractions:
        if not rest:
            raise ValueError("a fraction of nothing")
        if not rest.startswith("{"):
            if len(rest) == 1:
                return text
            rest = f"{{{rest[0]}}}" + (rest[1:] if rest[1] == "{" else f"{{{rest[1]}}}{rest[2:]}")
        braced.append(rest)
    return "\\frac".join(braced)


def _minerva_form(text: str) -> str:
    text = _replaced(text.rpartition("=")[2], _MINERVA_SPELLINGS)
    for pattern, replacement in _MINERVA_PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    digits = text.replace(",", "")
    return digits if digits.isdigit() else text.strip()


def _replaced(text: str, spellings: dict[str, str]) -> str:
    for old, new in spellings.items():
        text = text.replace(old, new)
    return text

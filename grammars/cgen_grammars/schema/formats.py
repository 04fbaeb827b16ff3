"""String formats as patterns, which serve both the mask and the check."""

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_MONTH_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_MONTH_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_LOCAL_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,12}})?"
_TIME = f"{_LOCAL_TIME}(?:[Zz]|[+-]{_CLOCK})"


def _amounts(units: str) -> str:
    """One or more of the units, in order, each after a number."""
    amounts = [rf"(?:\d{{1,12}}{unit})" for unit in units]
    options = [amount + "".join(f"{later}?" for later in amounts[index + 1 :]) for index, amount in enumerate(amounts)]
    return "(?:" + "|".join(options) + ")"


_DURATION = rf"P(?:{_amounts('YMD')}(?:T{_amounts('HMS')})?|T{_amounts('HMS')}|{_amounts('W')})"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    options = [f"(?:{group}:){{7}}{group}", f"(?:{group}:){{6}}{_IPV4}"]
    for num_before in range(8):  # "::" stands for at least one group
        room = 7 - num_before
        after = [f"(?:{group}:){{0,{room - 1}}}{group}"] if room else []
        after += [f"(?:{group}:){{0,{room - 2}}}{_IPV4}"] if room > 1 else []
        options.append(":".join([group] * num_before) + "::(?:" + "|".join([*after, ""]) + ")")
    return "(?:" + "|".join(options) + ")"


_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _uri(letters: str, may_be_relative: bool) -> str:
    def character(extra: str) -> str:
        return rf"(?:[{letters}.~!$&'()*+,;={extra}-]|%{_HEX}{{2}})"

    authority = rf"//(?:{character(':')}*@)?(?:\[{_ipv6()}\]|{character('')}*)(?::\d*)?"
    path = f"(?:/{character(':@/')}*)?"
    rooted = f"{authority}{path}|/(?:{character(':@')}+{path})?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{rooted}|{character(':@')}+{path})?"
    if may_be_relative:
        start = f"(?:{start}|{rooted}|{character('@')}+{path})?"
    return rf"{start}(?:\?{character(':@/?')}*)?(?:#{character(':@/?')}*)?"


_IRI_LETTERS = r"\w\xa0-\ud7ff\uf900-\uffef\U00010000-\U000efffd"
_IPV4_PREFIX = rf"{_IPV4}(?:/(?:3[0-2]|[12]?\d))?"
_IPV6_PREFIX = rf"{_ipv6()}(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?"
_WITH_PREFIX = {"4": _IPV4_PREFIX, "6": _IPV6_PREFIX, "any": f"(?:{_IPV4_PREFIX}|{_IPV6_PREFIX})"}
_PYDANTIC_FORMATS = {
    **{f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for v in "1345678"},
    **{f"ipv{v}{kind}": pattern for v, pattern in _WITH_PREFIX.items() for kind in ("network", "interface")},
    "ipvanyaddress": f"(?:{_IPV4}|{_ipv6()})",
}

FORMATS = {
    name: f"^{pattern}$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "date-time-local": f"{_DATE}[Tt]{_LOCAL_TIME}",
        "duration": _DURATION,
        "email": rf"{_ATOM}(?:\.{_ATOM})*@{_HOSTNAME}",
        "hostname": _HOSTNAME,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uri": _uri(r"\w", may_be_relative=False),
        "uri-reference": _uri(r"\w", may_be_relative=True),
        "iri": _uri(_IRI_LETTERS, may_be_relative=False),
        "iri-reference": _uri(_IRI_LETTERS, may_be_relative=True),
        "uri-template": r"(?:[^\x00-\x20{}]|\{[+#./;?&]?[\w%.,:*]+\})*",
        "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
        "uuid": "-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12)),
        **_PYDANTIC_FORMATS,
    }.items()
}

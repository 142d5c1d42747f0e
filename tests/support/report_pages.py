"""Reading parts of a rendered report."""

import html
import json
import re


def plain(text):
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", text)).split())


def section(page, name):
    return re.search(f'<section id="{name}">(.*?)</section>', page, re.DOTALL)[1]


def sections(page):
    return re.findall('<section id="(.*?)">', page)


def figures(page):
    return json.loads(re.search(r'<script id="figures"[^>]*>(.*?)</script>', page)[1])

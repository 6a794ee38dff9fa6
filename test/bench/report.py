"""Print the JSON of `make bench` as the table of docs/performance.md, and draw its chart."""
import argparse
import json
import os
import re
from html import escape
from pathlib import Path

COLUMNS = {"stock": "Stock agents", "native": "netagent, native DHCP", "dnsmasq": "netagent, dnsmasq"}
COLOURS = {"stock": "#9a9a9a", "native": "#0b6bcb", "dnsmasq": "#e69f00"}
THROUGHPUT = "DHCP: exchanges per server CPU s"
# By the label of the measurement: the row's title, and its unit.
ROWS = {
    "at rest: PSS, MiB": ("Memory at rest (PSS)", "MiB"),
    "at rest: processes": ("Processes at rest", ""),
    "at rest: CPU ms in 20 s": ("Idle CPU in 20 s", "ms"),
    "cold start: CPU s until quiet, agents": ("Cold start, agents' CPU", "s"),
    "cold start: s until all addresses": ("Cold start, until all addresses are set", "s"),
    "cold start: s until all ports are wired": ("Cold start, until the L2 agent has wired all ports", "s"),
    "warm restart: CPU s, agents": ("Warm restart, agents' CPU", "s"),
    "warm restart: CPU s, neutron-server": ("Warm restart, neutron-server's CPU", "s"),
    "warm restart: DHCP gap, ms (floor 50)": ("Warm restart, longest gap in DHCP", "ms"),
    "floating IP: median ms": ("New floating IP, until it answers", "ms"),
    "port on the big network: median ms": ("New port on the big network, until its offer", "ms"),
    THROUGHPUT: ("DHCP exchanges per server CPU second", ""),
}


def machine():
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{os.cpu_count()} cores of {model[1] if model else os.uname().machine}, Linux {os.uname().release}"


def number(value):
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(rows):
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---", *["--:"] * (len(header) - 1)], *body))


def cell(label, unit, kind, results):
    """A figure, and how it compares with the stock agents'."""
    value, stock = results[kind].get(label), results.get("stock", {}).get(label)
    text = "-" if value is None else f"{number(value)} {unit}".strip()
    if kind == "stock" or not value or not stock:
        return text
    factor = max(value, stock) / min(value, stock)
    if factor < 1.05:
        return f"{text} (same)"
    return f"{text} ({factor:.{0 if factor >= 10 else 1}f}x {'less' if value < stock else 'more'})"


def markdown(run, everything=False):
    results = run["results"]
    rows = {label: (label, "") for found in results.values() for label in found} if everything else ROWS
    parts = [table([["Figure", *map(COLUMNS.get, results)],
                    *([title, *(cell(label, unit, kind, results) for kind in results)]
                      for label, (title, unit) in rows.items())])]
    if run["kea"]:
        rates = "; ".join(f"{number(found[THROUGHPUT])} ({setup})" for setup, found in run["kea"].items())
        parts.append(f"Kea's DHCP exchanges per server CPU second: {rates}.")
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    parts.append(f"{run['tenants']} tenants and a big network of {run['ports']:,} ports, on {run['machine']}.\n{versions}.")
    return "\n\n".join(parts + [f"Failed: {failure}" for failure in run["failures"]])


def chart(run):
    """Two columns of panels. Each has a linear scale of its own, since the units differ."""
    results, width, longest, pitch = run["results"], 420, 300, 16
    labels = [label for label, (_, unit) in ROWS.items() if unit or label == THROUGHPUT]
    height, shapes = 36 + pitch * len(results), []

    def bar(x, y, length, kind, text):
        shapes.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="12" fill="{COLOURS[kind]}"/>'
                      f'<text x="{x + length + 6:.1f}" y="{y + 10}">{escape(text)}</text>')
    for n, kind in enumerate(results):
        bar(16 + 200 * n, 14, 12, kind, COLUMNS[kind])
    for n, label in enumerate(labels):
        x, y, (title, unit) = 16 + width * (n % 2), 56 + height * (n // 2), ROWS[label]
        shapes.append(f'<text x="{x}" y="{y}" font-weight="bold">{escape(title)}'
                      f'{" (more is better)" * (label == THROUGHPUT)}</text>')
        values = {kind: found[label] for kind, found in results.items() if label in found}
        for row, (kind, value) in enumerate(values.items()):
            length = max(1, longest * value / (max(values.values()) or 1))
            bar(x, y + 8 + pitch * row, length, kind, f"{number(value)} {unit}".strip())
    size = f'width="{2 * width}" height="{44 + height * ((len(labels) + 1) // 2)}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
                      f"<title>netagent and the stock agents with {run['tenants']} tenants</title>",
                      f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--all", action="store_true", help="print every figure, not only the main ones")
    parser.add_argument("--svg", type=Path, help="write the chart here")
    args = parser.parse_args()
    run = json.loads(args.json.read_text())
    print(markdown(run, args.all))
    if args.svg:
        args.svg.write_text(chart(run))


if __name__ == "__main__":
    main()

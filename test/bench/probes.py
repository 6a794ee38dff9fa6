"""Clients that time DHCP and floating IPs. They build their own packets, so that no process start is timed."""
import contextlib
import os
import select
import socket
import struct
import time
from time import monotonic as now

from meter import agents_cpu
from places import inside

DISCOVER, OFFER, REQUEST, ACK = 1, 2, 3, 5


def checksummed(data, at):
    return data[:at] + struct.pack("!H", -int.from_bytes(data, "big") % 0xFFFF) + data[at + 2:]


def dhcp_frame(mac, kind, options=b""):
    """Asks for a broadcast reply: unicast to 1000 clients would fill the machine's neighbour table."""
    mac = bytes.fromhex(mac.replace(":", ""))
    body = struct.pack("!4B4sHH16x16s192x4s64s", 1, 1, 6, 0, mac[2:], 0, 0x8000, mac, b"\x63\x82\x53\x63",
                       bytes([53, 1, kind, 55, 7, 1, 3, 6, 15, 26, 28, 121]) + options + b"\xff")
    ip = checksummed(struct.pack("!BxH4xBB6x4s", 0x45, 28 + len(body), 64, 17, b"\xff" * 4), 10)
    return b"\xff" * 6 + mac + b"\x08\x00" + ip + struct.pack("!4H", 68, 67, 8 + len(body), 0) + body


def dhcp_reply(frame):
    """(message type, MAC, address given, server identifier); all None for any other frame."""
    if frame[23] != 17 or frame[34:38] != b"\0\x43\0\x44":
        return None, None, None, None
    options, at = {}, 282
    while at + 1 < len(frame) and frame[at] != 255 and not (53 in options and 54 in options):
        options[frame[at]] = frame[at + 2:at + 2 + frame[at + 1]]
        at += 2 + frame[at + 1] if frame[at] else 1
    return options.get(53, b"\0")[0], frame[70:76].hex(":"), socket.inet_ntoa(frame[58:62]), options.get(54, b"")


def packet_socket(netns, device):
    with inside(netns):
        sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    sock.bind((device, 0x0800))
    return sock


def dhcp_probe(netns, device, mac, address):
    sock = packet_socket(netns, device)
    return (sock, lambda: sock.send(dhcp_frame(mac, DISCOVER)),
            lambda frame: dhcp_reply(frame)[:3] == (OFFER, mac, address))


def ping_probe(fip):
    """Each ping is a new flow, so needs the NAT rule. TTL 63 means that the machine answered, not its router."""
    with inside("/run/netns/outside"):
        sock = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)
    address = fip["floating_ip_address"]
    return (sock, lambda: sock.sendto(checksummed(b"\x08\0\0\0" + os.urandom(4), 2), socket.MSG_DONTWAIT, (address, 0)),
            lambda packet: (packet[8], socket.inet_ntoa(packet[12:16]), packet[20]) == (63, address, 0))


def answers(probe, every, seconds, enough=lambda: False):
    """Ask at a steady pace; yield the time of each answer."""
    (sock, ask, is_answer), deadline = probe, now() + seconds
    with sock:
        while (due := now() + every) < deadline and not enough():
            with contextlib.suppress(BlockingIOError):
                ask()
            while select.select([sock], [], [], max(0, due - now()))[0]:
                if is_answer(sock.recv(2048)):
                    yield now()


def latency(probe):
    asked = now()
    for answered in answers(probe, 0.01, 120):
        return answered - asked
    raise AssertionError("no answer within 120 s")


def longest_gap(probe, seconds, over):
    """Milliseconds without an answer, until the event `over` is set."""
    times = [now(), *answers(probe, 0.05, seconds, over.is_set), now()]
    return 1000 * max(b - a for a, b in zip(times, times[1:]))


def storm(sock, leases, seconds=5, window=32):
    """Full exchanges for {MAC: address}, `window` at once. Only an ACK of the right address counts."""
    macs, requests, turn, done, cpu0, own0, t0 = list(leases), {}, 0, 0, agents_cpu(), time.process_time(), now()
    discovers, window = [dhcp_frame(mac, DISCOVER) for mac in macs], min(window, len(macs))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 500_000))
    free = window
    while now() < t0 + seconds:
        for turn in range(turn + 1, turn + 1 + free):
            sock.send(discovers[turn % len(macs)])
        try:
            kind, mac, address, server = dhcp_reply(sock.recv(2048))
        except BlockingIOError:  # all were lost
            free = window
            continue
        if kind == OFFER:
            if mac not in requests:
                requests[mac] = dhcp_frame(mac, REQUEST, b"\x32\4" + socket.inet_aton(address) + b"\x36\4" + server)
            sock.send(requests[mac])
        free = int(kind == ACK and leases.get(mac) == address)
        done += free
    assert done, "no DHCP exchange finished"
    return {"DHCP: exchanges per s": done / (now() - t0),
            "DHCP: exchanges per server CPU s": done / (agents_cpu() - cpu0),
            "DHCP: client CPU, % (near 100: it is the limit)": 100 * (time.process_time() - own0) / (now() - t0)}

package main

import (
	"bufio"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"netagent/internal/nettest"
)

// captured returns what tcpdump makes of all that a capture saw while work ran.
func captured(t *testing.T, subject string, work func()) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "capture.pcapng")
	command := program(t, "capture", subject, "--output", file, "--duration", "10m")
	says, err := command.StderrPipe()
	if err == nil {
		err = command.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = command.Process.Kill() }()
	if line, _ := bufio.NewReader(says).ReadString('\n'); !strings.HasPrefix(line, "Capturing") {
		t.Fatalf("capture %s says %q", subject, line)
	}
	work()
	if err := command.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	if err := command.Wait(); err != nil {
		t.Fatalf("after Ctrl-C: %v", err)
	}
	if info, err := os.Stat(file); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the file is %v, %v", info, err)
	}
	return box.Sh(t, "tcpdump -nr - <%s", file)
}

func TestCaptureTakesWhatItIsAskedFor(t *testing.T) {
	c := newCloud(t)
	c.boot(t)
	db := plug(t, privateBridge, "fa:16:3e:00:00:20")
	work := func() {
		for _, guest := range []nettest.Place{c.web, db} {
			nettest.Eventually(t, "a guest has its lease", func() bool { return lease(t, guest) != "" })
			guest.Sh(t, "ping -c1 -w30 %s", gatewayAddress)
		}
	}
	const (
		webInside  = "10.0.0.10 > 203.0.113.1: ICMP echo request"
		webOutside = "203.0.113.10 > 203.0.113.1: ICMP echo request"
		webAnswer  = "203.0.113.1 > 10.0.0.10: ICMP echo reply"
		webAsks    = "Request from " + webMAC
		webLeases  = "BOOTP/DHCP, Reply"
		dbInside   = "10.0.0.20 > 203.0.113.1: ICMP echo request"
		dbOutside  = "203.0.113.2 > 203.0.113.1: ICMP echo request"
	)
	for subject, want := range map[string]struct{ inOrder, never []string }{
		"web":       {[]string{webAsks, webLeases, webInside, webOutside, webAnswer}, []string{"10.0.0.20", "00:00:20", dbOutside}},
		webFloating: {[]string{webInside, webOutside}, []string{dbInside}},
		"router":    {[]string{webInside, webOutside, webAnswer, dbInside, dbOutside}, nil},
		"private":   {[]string{webAsks, webLeases, webInside, webAnswer, dbInside}, []string{webOutside, dbOutside}},
		"public":    {[]string{webOutside, dbOutside}, []string{"10.0.0."}},
	} {
		seen := captured(t, subject, work)
		rest := seen
		for _, packet := range want.inOrder {
			var found bool
			_, rest, found = strings.Cut(rest, packet)
			if !found {
				t.Errorf("capture %s lacks %q, or has it out of order:\n%s", subject, packet, seen)
			}
		}
		for _, packet := range want.never {
			if strings.Contains(seen, packet) {
				t.Errorf("capture %s has %q:\n%s", subject, packet, seen)
			}
		}
	}

	c.web.Start(t, "ping -q -c 20000 -i 0.01 -s 1000 %s", gatewayAddress)
	capture := asProgram + " " + program(t).Path + " capture "
	if lines := box.Sh(t, "%s web --count 5 --snap-length 70 2>/dev/null | tcpdump -enr - 2>/dev/null", capture); strings.Count(lines, "\n") != 4 || !strings.Contains(lines, "length 1042") {
		t.Errorf("five packets, cut short, read as:\n%s", lines)
	}
	// The reader's end is the capture's, long before its minute is over.
	box.Sh(t, "{ %s web --duration 1h || kill $$; } | tcpdump -c1 -nr -", capture)
	file := filepath.Join(t.TempDir(), "short.pcapng")
	expect(t, "capture router --json --duration 100ms --output "+file, 0, `"file": "`+file, `"device": "qg-`, `"missed": 0`)
	box.Sh(t, "ln -s %[1]s.target %[1]s.link", file)
	for _, taken := range []string{file, file + ".link"} {
		expect(t, "capture web --count 1 --output "+taken, 1, "exists")
	}
	if said, err := box.Try("%s web --count 1 >/dev/full", capture); err == nil || !strings.Contains(said, "no space left") {
		t.Errorf("on a full disk: %v\n%s", err, said)
	}
	// The pipe is full from the start, and nobody reads it.
	const stall = "mkfifo %[1]s; exec 3<>%[1]s; dd if=/dev/zero of=%[1]s oflag=nonblock count=9999 || :; %[2]s web --duration 100ms >%[1]s"
	if said, err := box.Try(stall, file+".pipe", capture); err == nil || !strings.Contains(said, "stalled") {
		t.Errorf("with a stalled reader: %v\n%s", err, said)
	}
	expect(t, "capture nobody", 4, "nobody")
	if said, err := box.Try("script -qec '%s web' /dev/null", capture); err == nil || !strings.Contains(said, "not for a terminal") {
		t.Errorf("on a terminal: %v\n%s", err, said)
	}
}

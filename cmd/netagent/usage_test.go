package main

import (
	"path/filepath"
	"testing"
)

func TestHelpVersionManualAndCompletions(t *testing.T) {
	commands := []string{"status", "show", "diff", "explain", "resync", "drain", "undrain", "release", "cleanup", "check", "pprof"}
	expect(t, "--version", 0, "netagent version devel")
	expect(t, "--version --config-file neutron.conf", 0, "netagent version devel")
	expect(t, "--help --role l3", 0, "Exit codes")
	expect(t, "--help", 0, append(commands, "--role", "--dhcp-config-file", "--topology", "Exit codes")...)
	expect(t, "man", 0, append(commands, ".TH NETAGENT 8", `\-\-dry\-run`, ".SH EXIT STATUS", ".SH FILES", ".SH ENVIRONMENT", ".SH SIGNALS")...)
	expect(t, "__complete show r", 0, "router")
	expect(t, "completion zsh", 0, "#compdef netagent")
	tool(t, expect(t, "completion bash", 0), "bash", "-n")
}

func TestMistakesExitWithTwo(t *testing.T) {
	bad := write(t, filepath.Join(t.TempDir(), "bad.conf"), "[DEFAULT]\ndebug = maybe\n[agent]\nextensions = snat\n")
	expect(t, "--nonsense", 2, "unknown flag", "--help")
	expect(t, "statsu", 2, "Did you mean", "status")
	expect(t, "--role=l3,l2", 2, `unknown role "l2"`)
	expect(t, "show port 1", 2, "neither router nor network")
	expect(t, "explain 10.0.0.300", 2, "is no IP address, MAC address or")
	expect(t, "release now", 2, "now")
	expect(t, "--config-file "+bad+".missing", 2, "bad.conf.missing: no such file")
	expect(t, "--config-file "+bad, 2, `bad.conf:2: [DEFAULT] debug = "maybe": must be true or false`, `no extension "snat"`)
	expect(t, "check --config-file "+bad, 1, "FAILED", "bad.conf:2", "snat")
}

func TestCommandsWithoutADaemonExitWithThree(t *testing.T) {
	socket := " --socket " + filepath.Join(t.TempDir(), "s")
	for _, line := range []string{"status", "show router 1", "diff", "explain ::1", "resync", "drain", "undrain", "pprof heap"} {
		expect(t, line+socket, 3, "no netagent is running")
	}
}

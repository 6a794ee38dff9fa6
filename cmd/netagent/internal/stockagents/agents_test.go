package stockagents

import (
	"errors"
	"os/exec"
	"slices"
	"testing"

	"netagent/cmd/netagent/internal/config"
	"netagent/internal/nettest"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func TestOnlyAnAgentsCommandLineCounts(t *testing.T) {
	for commandLine, want := range map[string]Agent{
		"/usr/bin/python3\x00-s\x00/usr/bin/neutron-l3-agent\x00--config-file\x00/a b\x00": {Role: config.L3, arguments: []string{"--config-file", "/a b"}},
		"neutron-dhcp-agent (python3 /usr/bin/neutron-dhcp-agent --config-dir=/a)\x00\x00": {
			Role: config.DHCP, arguments: []string{"python3", "/usr/bin/neutron-dhcp-agent", "--config-dir=/a"},
		},
		"neutron-metadata-agent (python3 --con": {Role: config.Metadata, arguments: []string{"python3", "--con"}, truncated: true},
		"neutron-l3-agent: master process [/usr/bin/neutron-l3-agent --config-dir /a]\x00\x00": {
			Role: config.L3, arguments: []string{"/usr/bin/neutron-l3-agent", "--config-dir", "/a"},
		},
		"neutron-dhcp-agent: master process [/usr/bin/neu":                    {Role: config.DHCP, arguments: []string{"/usr/bin/neu"}, truncated: true},
		"neutron-dhcp-agent: ServiceWrapper worker(0)\x00":                    {Role: config.DHCP, truncated: true},
		"neutron-openvswitch-agent: master process [x]":                       {},
		"less\x00/etc/init.d/neutron-l3-agent\x00":                            {},
		"journalctl\x00-u\x00neutron-l3-agent\x00":                            {},
		"neutron-keepalived-state-change (python3 /usr/bin/neutron-l3-agent)": {},
		"python3\x00-u\x00": {},
		"":                  {},
	} {
		got := parseCommandLine(commandLine)
		if got.Role != want.Role || want.Role != "" && (got.truncated != want.truncated || !slices.Equal(got.arguments, want.arguments)) {
			t.Errorf("%q gives %#v, want %#v", commandLine, got, want)
		}
	}
}

func TestAWorkerCountsButItsMasterTellsTheSettings(t *testing.T) {
	start := func(title string) int {
		process := exec.CommandContext(t.Context(), "cat")
		process.Args[0] = title
		input, inputErr := process.StdinPipe()
		output, outputErr := process.StdoutPipe()
		if err := errors.Join(inputErr, outputErr, process.Start()); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = process.Wait() })
		// The command line is empty until the program runs.
		_, inputErr = input.Write([]byte{0})
		_, outputErr = output.Read(make([]byte, 1))
		if err := errors.Join(inputErr, outputErr); err != nil {
			t.Fatal(err)
		}
		return process.Process.Pid
	}
	for _, title := range []string{"neutron-l3-agent: ServiceWrapper worker(0)", "neutron-l3-agent: master process [neutron-l3-agent]"} {
		pid := start(title)
		if found := Find(config.L3); len(found) != 1 || found[0].PID != pid {
			t.Errorf("found %v, want the process %d, %q", found, pid, title)
		}
	}
}

func FuzzParseCommandLine(f *testing.F) {
	f.Add("python3\x00-s\x00neutron-l3-agent\x00")
	f.Add("neutron-l3-agent (")
	f.Fuzz(func(t *testing.T, commandLine string) {
		if role := parseCommandLine(commandLine).Role; role != "" && !slices.Contains(config.Roles, role) {
			t.Errorf("the role is %q", role)
		}
	})
}

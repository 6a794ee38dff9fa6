package kit

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

// Log is what a daemon has written since some moment.
type Log struct {
	path string
	from int64
}

// Follow begins at the present end of a daemon's log, such as "host1-netagent".
func Follow(daemon string) Log {
	log := Log{path: Path("log", daemon+".log")}
	if info, err := os.Stat(log.path); err == nil {
		log.from = info.Size()
	}
	return log
}

// Lines returns the lines that hold the text, in any letter case.
func (l Log) Lines(text string) []string {
	data, _ := os.ReadFile(l.path) // a daemon that never ran has said nothing
	return slices.DeleteFunc(strings.Split(string(data[l.from:]), "\n"), func(line string) bool {
		return line == "" || !strings.Contains(strings.ToLower(line), strings.ToLower(text))
	})
}

// Says is a probe for a line that holds the text.
func (l Log) Says(text string) error {
	if len(l.Lines(text)) == 0 {
		return fmt.Errorf("%s has no %q", l.path, text)
	}
	return nil
}

// showLogsOnFailure prints the end of netagent's log, and the errors of Neutron's own programs.
func showLogsOnFailure(t testing.TB) {
	shown := map[Log]string{Follow("neutron-server"): " ERROR ", Follow("neutron-rpc-server"): " ERROR "}
	for _, host := range Hosts() {
		shown[Follow(host.Name+"-netagent")] = ""
		for _, agent := range []string{"l2", "l3", "dhcp", "metadata"} {
			shown[Follow(host.Name+"-"+agent)] = " ERROR "
		}
	}
	t.Cleanup(func() {
		if !t.Failed() {
			return
		}
		for log, text := range shown {
			limit := 10
			if text == "" {
				limit = 60
			}
			if lines := log.Lines(text); len(lines) > 0 {
				t.Logf("%s:\n%s", log.path, strings.Join(lines[max(0, len(lines)-limit):], "\n"))
			}
		}
	})
}

// failOnDataRace reads the race detector's reports from the log, since a daemon that is killed has no exit code.
func failOnDataRace(t testing.TB) {
	for _, host := range Hosts() {
		log := Follow(host.Name + "-netagent")
		t.Cleanup(func() {
			_, report, found := strings.Cut(strings.Join(log.Lines(""), "\n"), "WARNING: DATA RACE")
			if found {
				t.Errorf("a data race on %s:%.6000s", host.Name, report)
			}
		})
	}
}

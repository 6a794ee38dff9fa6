package main

import (
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
)

func TestSIGHUPTakesWhatItCanAndNamesTheRest(t *testing.T) {
	flags, directory := unreachableCloud(t, "debug = false\nmetadata_port = 9697")
	file := filepath.Join(directory, "neutron.conf")
	original, daemon := read(t, file), start(t, flags)
	// hangUp returns what is logged from the signal until a line with the words.
	hangUp := func(words string, edits ...string) (said string) {
		t.Helper()
		write(t, file, strings.NewReplacer(edits...).Replace(original))
		before := len(read(t, daemon.logPath))
		daemon.signal(t, unix.SIGHUP)
		nettest.Eventually(t, "the log says "+words, func() bool {
			said = read(t, daemon.logPath)[before:]
			return strings.Contains(said, words)
		})
		return said
	}
	const debugLine = "level=DEBUG"

	said := hangUp("SIGHUP changes nothing", "debug = false", "debug = true", "9697", "many")
	if !containsAll(said, file+":9", "metadata_port") {
		t.Errorf("the fault is not named: %s", said)
	}
	hangUp(`changed=""`)
	if log := read(t, daemon.logPath); strings.Contains(log, debugLine) {
		t.Errorf("a bad file has turned debug on:\n%s", log)
	}

	edits := []string{"debug = false", "debug = true", "9697", "9696", "secret = hunter2", "secret = hunter3"}
	said = hangUp("needs a restart", edits...)
	if !containsAll(said, `changed="[DEFAULT] debug, [DEFAULT] metadata_proxy_shared_secret"`, `setting="[DEFAULT] metadata_port" at=`+file+":9", debugLine) {
		t.Errorf("the log says: %s", said)
	}
	if again := hangUp("needs a restart", edits...); !strings.Contains(again, `changed=""`) {
		t.Errorf("at the second signal: %s", again)
	}
	if log := read(t, daemon.logPath); strings.Contains(log, "hunter") {
		t.Errorf("a secret is shown:\n%s", log)
	}
}

package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/guest/link"
)

// asProgram makes the test binary behave as netagent, so that the tests need no compiler.
const asProgram = "NETAGENT_TEST_AS_PROGRAM=1"

func TestMain(m *testing.M) {
	// The guest-services process is given no environment.
	if slices.Contains(os.Environ(), asProgram) || slices.Equal(os.Args[1:], []string{link.Command}) {
		main()
	}
	nettest.Main(m)
}

func program(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	command := exec.Command(self, args...)
	command.Env = append(os.Environ(), asProgram)
	return command
}

// run returns a command's exit code, and all that it printed.
func run(t testing.TB, args ...string) (int, string) {
	t.Helper()
	command := program(t, args...)
	output, err := command.CombinedOutput()
	if err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatal(err)
	}
	return command.ProcessState.ExitCode(), string(output)
}

func containsAll(text string, parts ...string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}

// expect runs a command line that has no quoting, and checks its exit code and its output.
func expect(t *testing.T, line string, code int, parts ...string) string {
	t.Helper()
	got, output := run(t, strings.Fields(line)...)
	if got != code || !containsAll(output, parts...) {
		t.Errorf("netagent %s: exit code %d, want %d and %q in:\n%s", line, got, code, parts, output)
	}
	return output
}

// await is expect for what becomes true.
func await(t *testing.T, line string, code int, parts ...string) {
	t.Helper()
	var output string
	defer func() {
		if t.Failed() {
			t.Logf("netagent %s last printed:\n%s", line, output)
		}
	}()
	nettest.Eventually(t, "netagent "+line, func() bool {
		var got int
		got, output = run(t, strings.Fields(line)...)
		return got == code && containsAll(output, parts...)
	})
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return value
}

func write(t testing.TB, path, text string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o700); err != nil {
		t.Fatal(err)
	}
	return path
}

func read(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// process is a running daemon.
type process struct {
	*exec.Cmd
	logPath string
}

// start runs a daemon in the sealed box until the test ends, and waits for its socket.
func start(t testing.TB, line string, environment ...string) process {
	t.Helper()
	return startAs(t, program(t, strings.Fields(line)...), line, environment...)
}

// startAs is start for a command that wraps the daemon.
func startAs(t testing.TB, command *exec.Cmd, line string, environment ...string) process {
	t.Helper()
	command.Env = append(command.Env, environment...)
	p := spawn(t, command)
	nettest.Eventually(t, "the daemon answers", func() bool {
		code, _ := run(t, append(strings.Fields(line), "status")...)
		return code <= 1
	})
	return p
}

// spawn is startAs without the wait.
func spawn(t testing.TB, command *exec.Cmd) process {
	t.Helper()
	nettest.NeedRoot(t)
	p := process{command, filepath.Join(t.TempDir(), "log")}
	log, err := os.Create(p.logPath)
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	p.Stderr = log
	if err := p.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = p.Process.Kill()
		_ = p.Wait()
		run(t, "release")
		// The log also has what the guest-services process wrote, whose exit code nobody sees.
		log := read(t, p.logPath)
		if t.Failed() || strings.Contains(log, "DATA RACE") {
			t.Error("the daemon's log:\n" + log)
		}
	})
	return p
}

func (p process) signal(t *testing.T, signal unix.Signal) {
	t.Helper()
	if err := p.Process.Signal(signal); err != nil {
		t.Fatal(err)
	}
}

func (p process) stop(t *testing.T) {
	t.Helper()
	p.signal(t, unix.SIGTERM)
	if err := p.Wait(); err != nil {
		t.Fatalf("after SIGTERM: %v", err)
	}
}

func (p process) kill(t *testing.T) {
	t.Helper()
	p.signal(t, unix.SIGKILL)
	_ = p.Wait()
}

// metricsAddress is on the sealed box's own loopback device.
const metricsAddress = "127.0.0.1:9698"

func get(t *testing.T, path string) (int, string) {
	t.Helper()
	nettest.NeedRoot(t)
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + metricsAddress + path)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return response.StatusCode, string(body)
}

func expectPage(t *testing.T, path string, code int, parts ...string) string {
	t.Helper()
	got, body := get(t, path)
	if got != code || !containsAll(body, parts...) {
		t.Errorf("GET %s: %d, want %d and %q in:\n%s", path, got, code, parts, body)
	}
	return body
}

// tool runs another program on some input, and fails the test if that objects.
func tool(t *testing.T, input string, argv ...string) {
	t.Helper()
	nettest.NeedRoot(t)
	command := exec.Command(argv[0], argv[1:]...)
	command.Stdin = bytes.NewBufferString(input)
	if output, err := command.CombinedOutput(); err != nil {
		t.Errorf("%s: %v\n%s", argv, err, output)
	}
}

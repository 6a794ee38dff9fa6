package process

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"netagent/cmd/netagent/internal/config"
)

func newTestLogger(t *testing.T, settings config.Log) (*Logger, *bytes.Buffer) {
	t.Helper()
	stderr := new(bytes.Buffer)
	log, err := NewLogger(settings, stderr)
	if err != nil {
		t.Fatal(err)
	}
	return log, stderr
}

func TestOsloLines(t *testing.T) {
	log, stderr := newTestLogger(t, config.Log{Format: "auto", Program: "neutron-l3-agent"})
	log.Debug("hidden")
	log.SetDebug(true)
	log.Debug("shown")
	log.With("role", config.L3, "router", 1).Warn("it fails", "error", "two\nlines", "level", 3)
	log.Error("a forged\nrecord")
	got := regexp.MustCompile(`(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} \d+ `).ReplaceAllString(stderr.String(), "")
	if want := `DEBUG netagent [-] shown
WARNING netagent.l3 [-] it fails router=1 error="two\nlines" level=3
ERROR netagent [-] "a forged\nrecord"
`; got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
}

func TestOsloJSON(t *testing.T) {
	log, stderr := newTestLogger(t, config.Log{Format: "oslo", JSON: true})
	log.With("role", config.DHCP).Warn("it fails", "network", 1)
	var got osloRecord
	if err := json.Unmarshal(stderr.Bytes(), &got); err != nil || got.Message != "it fails" || got.LevelName != "WARNING" ||
		got.Name != "netagent.dhcp" || string(got.Extra) != `{"network":1}` {
		t.Errorf("%v in %s", err, stderr)
	}
}

const loggingConf = `[loggers]
keys = root,neutron
[logger_root]
level = WARNING
handlers = null
[logger_neutron]
level = INFO
handlers = console, file
qualname = neutron
[handler_null]
class = logging.NullHandler
args = ()
[handler_console]
class = StreamHandler
args = (sys.stderr,)
formatter = context
[handler_file]
class = handlers.WatchedFileHandler
level = ERROR
args = ('FILE',)
formatter = json
[formatter_context]
class = oslo_log.formatters.ContextFormatter
datefmt = %Y-%m-%d %H:%M:%S
[formatter_json]
class = oslo_log.formatters.JSONFormatter
`

func TestLogConfigAppend(t *testing.T) {
	for name, test := range map[string]struct {
		from, to, stderr string
		toFile           bool
	}{
		"as it is":           {"", "", "INFO netagent [-] calm", true},
		"saved on Windows":   {"\n", "\r\n", "INFO netagent [-] calm", true},
		"at a higher level":  {"level = INFO", "level = ERROR", "ERROR netagent [-] grave", true},
		"with syslog":        {"class = StreamHandler", "class = handlers.SysLogHandler", "SysLogHandler", true},
		"with a format":      {"class = oslo_log.formatters.ContextFormatter", "format = %(message)s", "[formatter_context]: is not honoured", true},
		"with a wrong level": {"level = INFO", "level = LOUD", "is no level", false},
		"lacking a handler":  {"console,", "absent,", "[handler_absent] is missing", false},
	} {
		t.Run(name, func(t *testing.T) {
			path, file := filepath.Join(t.TempDir(), "logging.conf"), filepath.Join(t.TempDir(), "log")
			if err := os.WriteFile(path, []byte(strings.NewReplacer("FILE", file).Replace(strings.ReplaceAll(loggingConf, test.from, test.to))), 0o600); err != nil {
				t.Fatal(err)
			}
			log, stderr := newTestLogger(t, config.Log{ConfigAppend: path})
			log.Info("calm")
			log.Error("grave")
			if !strings.Contains(stderr.String(), test.stderr) || strings.Contains(stderr.String(), "calm") == (test.to == "level = ERROR") {
				t.Errorf("standard error has:\n%s", stderr)
			}
			plain := filepath.Join(t.TempDir(), "plain")
			want := map[bool]string{true: file, false: plain}[test.toFile]
			if got := LogFiles(config.Log{ConfigAppend: path, File: plain}); !slices.Equal(got, []string{want}) {
				t.Errorf("the log's files are %v, want %s", got, want)
			}
			written, _ := os.ReadFile(file)
			if bytes.HasPrefix(written, []byte(`{"message":"grave"`)) != test.toFile {
				t.Errorf("the file has:\n%s", written)
			}
		})
	}
}

func FuzzReadLogConfig(f *testing.F) {
	f.Add(loggingConf)
	f.Fuzz(func(t *testing.T, text string) {
		path := filepath.Join(t.TempDir(), "logging.conf")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if read, err := ReadLogConfig(path); (read == nil) == (err == nil) {
			t.Errorf("got %v and %v", read, err)
		}
	})
}

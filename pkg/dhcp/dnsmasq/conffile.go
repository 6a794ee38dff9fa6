package dnsmasq

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"

	"github.com/google/renameio/v2"

	"netagent/pkg/netutil/child"
)

const (
	confFlag = "--conf-file="
	// copyFolder holds the checked copies of configuration files that are not root's alone.
	copyFolder = "/run/netagent-dnsmasq"
	giveToRoot = "give the configuration file and the folders above it to root alone"
)

var (
	// actsAsRoot matches the options by which dnsmasq runs a program or writes a file as root, or reads more options.
	// dhcp-lease is another name of dhcp-leasefile.
	actsAsRoot = regexp.MustCompile(`dhcp-(lua)?script|conf-(script|file|dir)|pid-file|dumpfile|dhcp-lease(file|\s*=)`)
	// logsToSyslog matches the harmless kind of log-facility line.
	logsToSyslog = regexp.MustCompile(`^\s*log-facility\s*=\s*\w+\s*(\s#[^/]*)?$`)
)

func (s Settings) configCopy() string {
	return filepath.Join(copyFolder, fmt.Sprintf("%.8x.conf", sha256.Sum256([]byte(s.ConfigFile))))
}

// CheckConfigFile returns an error if a dnsmasq_config_file cannot be read, or would let a user other than root act as
// root.
func CheckConfigFile(path string) (warnings []string, err error) {
	if trusted(path) {
		_, err := ReadConfigFile(path)
		return nil, err
	}
	_, logsToFile, err := checkedOptions(path)
	if logsToFile {
		warnings = append(warnings, fmt.Sprintf(
			"dnsmasq_config_file: the log-facility in %s is left out, since root would open that file, and dnsmasq logs to syslog: %s",
			path, giveToRoot))
	}
	return warnings, err
}

// trusted is also true where dnsmasq has a container of its own: that has the host's file, and could not reach a copy.
func trusted(path string) bool {
	return path == "" || path == os.DevNull || rootsAlone(path) || child.InSideContainer("dnsmasq")
}

// ReadConfigFile returns the text of a dnsmasq_config_file, and never waits for the writer of a pipe.
func ReadConfigFile(path string) ([]byte, error) {
	if path == "" || path == os.DevNull {
		return nil, nil
	}
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("dnsmasq_config_file: %w", err)
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, fmt.Errorf("dnsmasq_config_file: %s is not a regular file", path)
	}
	return io.ReadAll(file)
}

// checkedOptions returns the options of a file that another user can change. A log file is left out and not refused,
// since Kolla names one by default.
func checkedOptions(path string) (options []byte, logsToFile bool, err error) {
	text, err := ReadConfigFile(path)
	if err != nil {
		return nil, false, err
	}
	for line := range bytes.Lines(text) {
		// dnsmasq drops quotes anywhere in a line, and takes the rest of a long line for a new one.
		unquoted := bytes.ReplaceAll(line, []byte(`"`), nil)
		switch option := actsAsRoot.Find(unquoted); {
		case bytes.HasPrefix(bytes.TrimSpace(line), []byte("#")):
			line = []byte("\n") // so that dnsmasq's errors name the right line
		case option != nil:
			return nil, false, fmt.Errorf("dnsmasq_config_file: %s has %s, which acts as root: %s", path, option, giveToRoot)
		case bytes.Contains(unquoted, []byte("log-facility")) && !logsToSyslog.Match(unquoted):
			line = []byte("\n")
			logsToFile = true
		}
		options = append(options, line...)
	}
	return options, logsToFile, nil
}

// rootsAlone reports whether only root can change a file, a link on the way to it, or a folder above either.
func rootsAlone(path string) bool {
	path, err := filepath.Abs(path)
	if err != nil {
		return false
	}
	for ; ; path = filepath.Dir(path) {
		info, err := os.Lstat(path)
		if err != nil || info.Sys().(*syscall.Stat_t).Uid != 0 {
			return false
		}
		if info.Mode().Type() == fs.ModeSymlink {
			if !linksToRootsAlone(path) {
				return false
			}
		} else if sticky := info.IsDir() && info.Mode()&fs.ModeSticky != 0; info.Mode()&0o022 != 0 && !sticky {
			return false
		}
		if path == "/" {
			return true
		}
	}
}

func linksToRootsAlone(link string) bool {
	_, loopErr := os.Stat(link)
	target, readErr := os.Readlink(link)
	folder, folderErr := filepath.EvalSymlinks(filepath.Dir(link))
	if !filepath.IsAbs(target) {
		target = filepath.Join(folder, target)
	}
	return loopErr == nil && readErr == nil && folderErr == nil && rootsAlone(target)
}

// prepare returns the command line to start. dnsmasq gets a copy of a configuration file that could change between
// the check and the start.
func (s *Daemons) prepare(instance Instance) ([]string, error) {
	settings := s.Settings
	if settings.LogDir != "" {
		if err := s.Store.MkdirAll(settings.logFolder(instance)); err != nil {
			return nil, fmt.Errorf("dnsmasq_base_log_dir: %w", err)
		}
	}
	argv := settings.commandLine(instance)
	if trusted(settings.ConfigFile) {
		return argv, nil
	}
	options, _, err := checkedOptions(settings.ConfigFile)
	if err != nil {
		return nil, err
	}
	err = os.MkdirAll(copyFolder, 0o700)
	if err == nil {
		err = renameio.WriteFile(settings.configCopy(), options, 0o600, renameio.WithTempDir(copyFolder))
	}
	if err != nil {
		return nil, fmt.Errorf("copy dnsmasq_config_file: %w", err)
	}
	argv[slices.Index(argv, confFlag+settings.ConfigFile)] = confFlag + settings.configCopy()
	return argv, nil
}

package dnsmasq

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"

	"github.com/google/renameio/v2"
)

const (
	confFlag = "--conf-file="
	// copyFolder holds the checked copies of configuration files that are not root's alone.
	copyFolder = "/run/netagent-dnsmasq"
)

// runsAsRoot matches the options by which dnsmasq runs a program as root, or reads more options.
var runsAsRoot = regexp.MustCompile(`dhcp-(lua)?script|conf-(script|file|dir)`)

func (s Settings) configCopy() string {
	return filepath.Join(copyFolder, fmt.Sprintf("%.8x.conf", sha256.Sum256([]byte(s.ConfigFile))))
}

// CheckConfigFile returns an error if a dnsmasq_config_file would let a user other than root run a program as root.
func CheckConfigFile(path string) error {
	_, _, err := checkedOptions(path)
	return err
}

// checkedOptions returns the options of a file that another user can change. Root's own is trusted, and is not read.
func checkedOptions(path string) (options []byte, trusted bool, err error) {
	if path == "" || path == os.DevNull || rootsAlone(path) {
		return nil, true, nil
	}
	// Opening a pipe would wait for its writer.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, false, fmt.Errorf("dnsmasq_config_file: %s is not a regular file", path)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, false, fmt.Errorf("dnsmasq_config_file: %w", err)
	}
	for line := range bytes.Lines(text) {
		if bytes.HasPrefix(bytes.TrimSpace(line), []byte("#")) {
			line = []byte("\n") // so that dnsmasq's errors name the right line
		}
		options = append(options, line...)
	}
	// dnsmasq drops quotes anywhere in a line, and takes the rest of a long line for a new one.
	unquoted := slices.DeleteFunc(slices.Clone(options), func(b byte) bool { return b == '"' })
	if option := runsAsRoot.Find(unquoted); option != nil {
		return nil, false, fmt.Errorf(
			"dnsmasq_config_file: %s has %s, which acts as root: give the file and the folders above it to root alone", path, option)
	}
	return options, false, nil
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
func (s *Supervisor) prepare(instance Instance) ([]string, error) {
	settings := s.Settings
	if settings.LogDir != "" {
		if err := s.Store.MkdirAll(settings.logFolder(instance)); err != nil {
			return nil, fmt.Errorf("dnsmasq_base_log_dir: %w", err)
		}
	}
	argv := settings.commandLine(instance)
	options, trusted, err := checkedOptions(settings.ConfigFile)
	if trusted || err != nil {
		return argv, err
	}
	if err = os.MkdirAll(copyFolder, 0o700); err == nil {
		err = renameio.WriteFile(settings.configCopy(), options, 0o600, renameio.WithTempDir(copyFolder))
	}
	if err != nil {
		return nil, fmt.Errorf("copy dnsmasq_config_file: %w", err)
	}
	argv[slices.Index(argv, confFlag+settings.ConfigFile)] = confFlag + settings.configCopy()
	return argv, nil
}

package namespace

import (
	"bytes"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

const sysctlDir = "/proc/sys/net/"

// ReadProcFile reads a short file of /proc into the buffer. It avoids os.File, which triples the system calls.
func ReadProcFile(path string, buffer []byte) ([]byte, error) {
	return readAt(unix.AT_FDCWD, path, buffer)
}

func readAt(dir int, path string, buffer []byte) ([]byte, error) {
	file, err := unix.Openat(dir, path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(file)
	length, err := unix.Read(file, buffer)
	if err != nil {
		return nil, err
	}
	return buffer[:length], nil
}

// Sysctls are the settings of the calling thread's namespace, and serve only that one. They hold folders such as ipv4
// open, because the kernel finds one by comparing it with those of all other namespaces.
type Sysctls struct{ folders map[string]int }

// Close may be followed by more use.
func (s *Sysctls) Close() {
	for _, folder := range s.folders {
		_ = unix.Close(folder)
	}
	s.folders = nil
}

func (s *Sysctls) locate(path string) (folder int, rest string, err error) {
	name, rest, _ := strings.Cut(path, "/")
	folder, open := s.folders[name]
	if !open {
		if folder, err = unix.Open(sysctlDir+name, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err != nil {
			return 0, "", err
		}
		if s.folders == nil {
			s.folders = map[string]int{}
		}
		s.folders[name] = folder
	}
	return folder, rest, nil
}

// Read takes a path as in spec.Sysctl.
func (s *Sysctls) Read(path string) (int, error) {
	folder, rest, err := s.locate(path)
	if err != nil {
		return 0, err
	}
	text, err := readAt(folder, rest, make([]byte, 32))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(bytes.TrimSpace(text)))
}

// Write does not compare first.
func (s *Sysctls) Write(setting spec.Sysctl) error {
	folder, rest, err := s.locate(setting.Path)
	if err != nil {
		return err
	}
	file, err := unix.Openat(folder, rest, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(file)
	_, err = unix.Write(file, strconv.AppendInt(nil, int64(setting.Value), 10))
	return err
}

// ReadSysctl reads one setting of the calling thread's namespace.
func ReadSysctl(path string) (int, error) {
	var sysctls Sysctls
	defer sysctls.Close()
	return sysctls.Read(path)
}

// WriteSysctl writes one setting of the calling thread's namespace.
func WriteSysctl(setting spec.Sysctl) error {
	var sysctls Sysctls
	defer sysctls.Close()
	return sysctls.Write(setting)
}

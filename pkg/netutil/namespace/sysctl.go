package namespace

import (
	"bytes"
	"strconv"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

const sysctlDir = "/proc/sys/net/"

// ReadProcFile reads a short file of /proc into the buffer. It avoids os.File, which triples the system calls.
func ReadProcFile(path string, buffer []byte) ([]byte, error) {
	file, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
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

// ReadSysctl reads a setting of the calling thread's namespace.
func ReadSysctl(path string) (int, error) {
	text, err := ReadProcFile(sysctlDir+path, make([]byte, 32))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(bytes.TrimSpace(text)))
}

// WriteSysctl writes a setting of the calling thread's namespace.
func WriteSysctl(s spec.Sysctl) error {
	file, err := unix.Open(sysctlDir+s.Path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(file)
	_, err = unix.Write(file, strconv.AppendInt(nil, int64(s.Value), 10))
	return err
}

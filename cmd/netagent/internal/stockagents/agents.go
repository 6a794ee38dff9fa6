// Package stockagents finds the stock agents that run on this host, by their processes.
package stockagents

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/config"
)

// Agent is a running stock agent.
type Agent struct {
	Role config.Role
	PID  int
	// arguments follow the program's name.
	arguments []string
	// truncated says that the end of the arguments is lost.
	truncated bool
}

func (a Agent) String() string { return fmt.Sprintf("%s (process %d)", a.Role.Program(), a.PID) }

func (a Agent) path(name string) string { return filepath.Join("/proc", strconv.Itoa(a.PID), name) }

// Find returns one agent for each of the roles that has one in our network namespace. Of an agent's processes, it
// prefers one that shows its arguments.
func Find(roles ...config.Role) (agents []Agent) {
	ours, _ := os.Readlink("/proc/self/ns/net")
	processes, _ := os.ReadDir("/proc")
	for _, process := range processes {
		pid, err := strconv.Atoi(process.Name())
		if err != nil || pid == os.Getpid() {
			continue
		}
		agent := readProcess(pid)
		if !slices.Contains(roles, agent.Role) || agent.isNetagent() {
			continue
		}
		if theirs, _ := os.Readlink(agent.path("ns/net")); theirs != ours {
			continue
		}
		if i := slices.IndexFunc(agents, func(found Agent) bool { return found.Role == agent.Role }); i < 0 {
			agents = append(agents, agent)
		} else if agents[i].truncated && !agent.truncated {
			agents[i] = agent
		}
	}
	return agents
}

// isNetagent is true for netagent under the agent's name. A stock agent is a script, so its executable is Python.
func (a Agent) isNetagent() bool {
	executable, _ := os.Readlink(a.path("exe"))
	name := filepath.Base(executable)
	return strings.HasPrefix(name, "netagent") || strings.HasPrefix(name, a.Role.Program())
}

// Runs is much cheaper than Find.
func (a Agent) Runs() bool { return readProcess(a.PID).Role == a.Role }

func readProcess(pid int) Agent {
	commandLine, _ := os.ReadFile(Agent{PID: pid}.path("cmdline"))
	agent := parseCommandLine(string(commandLine))
	agent.PID = pid
	return agent
}

// titles are the forms that an agent gives its command line: the program, start, the arguments and end.
var titles = []struct{ start, end string }{
	{" (", ")"},
	{": master process [", "]"}, // without eventlet, as in Neutron 29
}

// parseCommandLine knows the command line as it was given, the titles, and a worker's "PROGRAM: NAME". The role is
// empty for any other process, such as an editor that has the program open.
func parseCommandLine(commandLine string) (agent Agent) {
	words := strings.Split(strings.TrimRight(commandLine, "\x00"), "\x00")
	program, _, titled := strings.Cut(words[0], " ")
	program = strings.TrimSuffix(program, ":")
	if titled && config.RoleOfProgram(program) != "" {
		return parseTitle(program, words[0])
	}
	if strings.HasPrefix(filepath.Base(words[0]), "python") {
		words = words[1:]
		for len(words) > 0 && strings.HasPrefix(words[0], "-") {
			words = words[1:]
		}
	}
	if len(words) == 0 {
		return agent
	}
	return Agent{Role: config.RoleOfProgram(words[0]), arguments: words[1:]}
}

func parseTitle(program, title string) Agent {
	for _, form := range titles {
		if given, matches := strings.CutPrefix(title, program+form.start); matches {
			given, whole := strings.CutSuffix(strings.TrimSpace(given), form.end)
			return Agent{Role: config.RoleOfProgram(program), arguments: strings.Fields(given), truncated: !whole}
		}
	}
	return Agent{Role: config.RoleOfProgram(program), truncated: true}
}

// Request describes how the agent was started, also if that was in a container. Its title may have overwritten
// some of its environment.
func (a Agent) Request() (config.StockRequest, error) {
	if a.truncated {
		return config.StockRequest{}, errors.New("its command line is cut short")
	}
	environment, environmentErr := os.ReadFile(a.path("environ"))
	directory, directoryErr := os.Readlink(a.path("cwd"))
	hostName, hostErr := a.hostName()
	return config.StockRequest{
		Role: a.Role, Arguments: a.arguments, Environment: strings.Split(string(environment), "\x00"),
		Root: a.path("root"), WorkingDirectory: directory, Home: a.home(), HostName: hostName,
	}, errors.Join(environmentErr, directoryErr, hostErr)
}

func (a Agent) home() string {
	var stat unix.Stat_t
	if unix.Stat(a.path(""), &stat) == nil {
		if account, err := user.LookupId(strconv.Itoa(int(stat.Uid))); err == nil {
			return account.HomeDir
		}
	}
	return "/nonexistent"
}

func (a Agent) hostName() (name string, err error) {
	namespace, err := os.Open(a.path("ns/uts"))
	if err != nil {
		return "", err
	}
	defer namespace.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWUTS)
		if err == nil {
			name, err = os.Hostname()
		}
	}()
	<-done
	return name, err
}

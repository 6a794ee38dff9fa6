package process

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"strings"

	"gopkg.in/ini.v1"
)

// LogConfig is what a log_config_append file, in the format of Python's logging module, says about Neutron's lines.
type LogConfig struct {
	level    slog.Level
	handlers []logHandler
	// Unhonoured names each part of that which netagent leaves out.
	Unhonoured []string
}

type logHandler struct {
	level slog.Level
	// path is empty for a stream.
	path           string
	stdout, asJSON bool
}

var pythonLevels = map[string]slog.Level{
	"": slog.LevelDebug, "NOTSET": slog.LevelDebug, "DEBUG": slog.LevelDebug, "INFO": slog.LevelInfo,
	"WARN": slog.LevelWarn, "WARNING": slog.LevelWarn, "ERROR": slog.LevelError, "CRITICAL": slog.LevelError, "FATAL": slog.LevelError,
}

// ReadLogConfig takes the logger "neutron" for netagent's, and the root logger where there is none.
func ReadLogConfig(path string) (*LogConfig, error) {
	file, err := ini.LoadSources(ini.LoadOptions{InsensitiveKeys: true, IgnoreInlineComment: true, AllowPythonMultilineValues: true}, path)
	if err != nil {
		return nil, err
	}
	if !file.HasSection("logger_root") {
		return nil, fmt.Errorf("%s has no [logger_root]", path)
	}
	loggers := []*ini.Section{file.Section("logger_root")}
	levelOf := loggers[0]
	for _, name := range listOf(file.Section("loggers"), "keys") {
		logger := file.Section("logger_" + name)
		if valueOf(logger, "qualname") != "neutron" {
			continue
		}
		if valueOf(logger, "propagate") == "0" {
			loggers = nil
		}
		loggers = append(loggers, logger)
		if level := valueOf(logger, "level"); level != "" && level != "NOTSET" {
			levelOf = logger
		}
	}
	config := new(LogConfig)
	config.level, err = readLevel(levelOf)
	for _, logger := range loggers {
		for _, name := range listOf(logger, "handlers") {
			err = errors.Join(err, config.addHandler(file, file.Section("handler_"+name)))
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

// valueOf leaves %(name)s alone, which the library would take for a reference to another key.
func valueOf(section *ini.Section, key string) string { return section.Key(key).Value() }

func listOf(section *ini.Section, key string) []string {
	return strings.Fields(strings.ReplaceAll(valueOf(section, key), ",", " "))
}

func readLevel(section *ini.Section) (slog.Level, error) {
	level, known := pythonLevels[strings.ToUpper(valueOf(section, "level"))]
	if !known {
		return level, fmt.Errorf("[%s] level = %.40q is no level", section.Name(), valueOf(section, "level"))
	}
	return level, nil
}

var firstString = regexp.MustCompile(`^\(\s*['"]([^'"]+)['"]`)

func className(section *ini.Section) string {
	class := valueOf(section, "class")
	return class[strings.LastIndex(class, ".")+1:]
}

func (c *LogConfig) addHandler(file *ini.File, section *ini.Section) error {
	level, err := readLevel(section)
	if err != nil {
		return err
	}
	handler := logHandler{level: level}
	class, arguments := className(section), valueOf(section, "args")
	switch path := firstString.FindStringSubmatch(arguments); {
	case class == "":
		return fmt.Errorf("[%s] is missing, or has no class", section.Name())
	case class == "NullHandler":
		return nil
	case class == "StreamHandler" || class == "ColorHandler":
		handler.stdout = strings.Contains(arguments, "stdout")
	case strings.HasSuffix(class, "FileHandler") && path != nil:
		handler.path = path[1]
		if strings.Contains(class, "Rotating") {
			c.leaveOut(section, "the rotation is not honoured: use logrotate")
		}
	default:
		c.leaveOut(section, fmt.Sprintf("the class %.40q is not honoured: its lines go to standard error", class))
	}
	formatter := file.Section("formatter_" + valueOf(section, "formatter"))
	switch class := className(formatter); {
	case class == "JSONFormatter":
		handler.asJSON = true
	case class != "ContextFormatter" && cmp.Or(class, valueOf(formatter, "format")) != "":
		c.leaveOut(formatter, "is not honoured: lines have oslo.log's default format")
	}
	c.handlers = append(c.handlers, handler)
	return nil
}

func (c *LogConfig) leaveOut(section *ini.Section, why string) {
	c.Unhonoured = append(c.Unhonoured, fmt.Sprintf("[%s]: %s", section.Name(), why))
}

package k3sconfig

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	maxFileSize     = 1 << 20
	openRCDirectory = "/etc/init.d"
)

var (
	// unitDirectories are in systemd's order of precedence.
	unitDirectories = []string{
		"/etc/systemd/system", "/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system",
	}
	enabledDirectories = []string{"/etc/systemd/system/multi-user.target.wants", "/etc/runlevels/default"}
	serviceNamePattern = regexp.MustCompile(`^((?:k3s|rke2)(?:-[\w-]+)?)(?:\.service)?$`)

	openRCCommandPattern   = regexp.MustCompile(`(?m)^command="?([^"\n]+)`)
	openRCArgumentsPattern = regexp.MustCompile(`(?ms)^command_args="((?:[^"\\]|\\.)*)"`)
)

// service is the command line and environment of a service's next start.
type service struct {
	name        string
	isOpenRC    bool
	command     []string
	environment map[string]string
}

// findRole returns the subcommand, [Server] or [Agent], or "" if the command has neither.
func (s service) findRole() Role {
	for _, word := range s.command {
		if role := Role(word); role == Server || role == Agent {
			return role
		}
	}
	return ""
}

// readOptionalFile returns nil if the file does not exist.
func readOptionalFile(ctx context.Context, h host.Host, filePath string) ([]byte, error) {
	data, err := host.ReadFile(ctx, h, filePath, maxFileSize)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
}

// readOptionalDirectory returns nil if the directory does not exist.
func readOptionalDirectory(ctx context.Context, h host.Host, directory string) ([]host.File, error) {
	entries, err := h.ReadDir(ctx, directory)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return entries, err
}

// listServiceNames returns the sorted names of the services of k3s and RKE2 that have an entry in one of directories.
func listServiceNames(ctx context.Context, h host.Host, directories []string) (names []string, err error) {
	for _, directory := range directories {
		entries, err := readOptionalDirectory(ctx, h, directory)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if match := serviceNamePattern.FindStringSubmatch(entry.Name); match != nil && entry.Mode.IsRegular() {
				names = append(names, match[1])
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

// readService returns a service without a command if neither systemd nor OpenRC has one of that name.
func readService(ctx context.Context, h host.Host, name string) (service, error) {
	s := service{name: name, environment: map[string]string{}}
	unit, err := readUnit(ctx, h, name+".service")
	if err != nil {
		return s, err
	}
	if unit != "" {
		return s, s.applyUnit(ctx, h, unit)
	}
	script, err := readOptionalFile(ctx, h, path.Join(openRCDirectory, name))
	command, arguments := openRCCommandPattern.FindSubmatch(script), openRCArgumentsPattern.FindSubmatch(script)
	if command == nil || arguments == nil {
		return s, err
	}
	words := splitWords(strings.NewReplacer("\\\n", " ", `\"`, `"`).Replace(string(arguments[1])))
	isRedirection := func(word string) bool { return strings.HasPrefix(strings.TrimLeft(word, "12"), ">") }
	s.isOpenRC, s.command = true, append([]string{string(command[1])}, slices.DeleteFunc(words, isRedirection)...)
	return s, s.applyEnvironmentFiles(ctx, h, []string{"/etc/environment", "/etc/rancher/k3s/" + name + ".env"})
}

// readUnit returns the text of a unit followed by its drop-ins, or "" if the unit does not exist.
func readUnit(ctx context.Context, h host.Host, unitName string) (string, error) {
	var text []byte
	for _, directory := range unitDirectories {
		var err error
		if text, err = readOptionalFile(ctx, h, path.Join(directory, unitName)); err != nil {
			return "", err
		} else if text != nil {
			break
		}
	}
	if len(text) == 0 {
		return "", nil
	}
	dropInPaths := map[string]string{}
	for _, directory := range slices.Backward(unitDirectories) {
		entries, err := readOptionalDirectory(ctx, h, path.Join(directory, unitName+".d"))
		if err != nil {
			return "", err
		}
		for _, entry := range entries {
			if path.Ext(entry.Name) == ".conf" && entry.Mode.IsRegular() {
				dropInPaths[entry.Name] = path.Join(directory, unitName+".d", entry.Name)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(dropInPaths)) {
		dropIn, err := readOptionalFile(ctx, h, dropInPaths[name])
		if err != nil {
			return "", err
		}
		text = append(append(text, "\n\n"...), dropIn...)
	}
	return string(text), nil
}

// applyUnit sets the command and the environment from the settings of a unit. An empty value resets a setting.
func (s *service) applyUnit(ctx context.Context, h host.Host, unit string) error {
	specifiers := strings.NewReplacer("%%", "%", "%N", s.name, "%p", s.name, "%n", s.name+".service")
	var environmentFiles []string
	for key, value := range parseAssignments(unit, " ") {
		switch value = specifiers.Replace(value); {
		case key == "ExecStart":
			s.command = splitWords(strings.TrimLeft(value, "-+!:"))
		case key == "EnvironmentFile" && value == "":
			environmentFiles = nil
		case key == "EnvironmentFile":
			environmentFiles = append(environmentFiles, strings.TrimPrefix(value, "-"))
		case key == "Environment" && value == "":
			clear(s.environment)
		case key == "Environment":
			for _, word := range splitWords(value) {
				name, content, _ := strings.Cut(word, "=")
				s.environment[name] = content
			}
		}
	}
	err := s.applyEnvironmentFiles(ctx, h, environmentFiles)
	s.command = expandVariables(s.command, s.environment)
	return err
}

func (s *service) applyEnvironmentFiles(ctx context.Context, h host.Host, paths []string) error {
	for _, filePath := range paths {
		data, err := readOptionalFile(ctx, h, filePath)
		if err != nil {
			return err
		}
		for name, value := range parseAssignments(string(data), "") {
			if s.isOpenRC { // A shell reads the file. systemd ignores such a line.
				name = strings.TrimPrefix(name, "export ")
			}
			s.environment[name] = unquoteValue(value)
		}
	}
	return nil
}

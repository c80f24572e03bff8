package standin

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"
)

// flags holds the values of each flag of one start, in order.
type flags map[string][]string

func (f flags) last(name string) string {
	if len(f[name]) == 0 {
		return ""
	}
	return f[name][len(f[name])-1]
}

func (f flags) isTrue(name string) bool { return f.last(name) == "true" }

// findEtcdArgument returns the value of etcd's flag name, which --etcd-arg passes on.
func (f flags) findEtcdArgument(name string) (value string) {
	for _, argument := range f["etcd-arg"] {
		if rest, ok := strings.CutPrefix(argument, name+"="); ok {
			value = rest
		}
	}
	return value
}

// loadFlags puts the configuration files' flags ahead of the command line, and uses a variable only for an unset flag.
// It shares no code with the library's reader, so that the tests compare two implementations.
func (m *Machine) loadFlags() (flags, error) {
	configPath := m.ResolvePath(m.configPath())
	dropIns, _ := filepath.Glob(configPath + ".d/*")
	result := flags{}
	for _, path := range append([]string{configPath}, dropIns...) {
		if extension := strings.ToLower(filepath.Ext(path)); extension != ".yaml" && extension != ".yml" {
			continue
		}
		var values map[string]any
		content, err := os.ReadFile(path)
		if err := errors.Join(err, yaml.Unmarshal(content, &values)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, key := range slices.Sorted(maps.Keys(values)) {
			name, isAppend := strings.CutSuffix(key, "+")
			if !isAppend {
				result[name] = nil
			}
			list, isList := values[key].([]any)
			if !isList {
				list = []any{values[key]}
			}
			for _, value := range list {
				result[name] = append(result[name], fmt.Sprint(value))
			}
		}
	}
	for _, arg := range m.Args[1:] {
		name, value, hasValue := strings.Cut(strings.TrimPrefix(arg, "--"), "=")
		if !hasValue {
			value = "true"
		}
		result[name] = append(result[name], value)
	}
	for name, suffix := range map[string]string{
		"token": "TOKEN", "token-file": "TOKEN_FILE", "server": "URL", "datastore-endpoint": "DATASTORE_ENDPOINT",
	} {
		if value := m.Environment[strings.ToUpper(m.cluster.Program)+"_"+suffix]; value != "" && len(result[name]) == 0 {
			result[name] = []string{value}
		}
	}
	return result, nil
}

// resolvePassword returns the password part of the token, or "" if the server has no token yet.
func (m *Machine) resolvePassword(f flags) (string, error) {
	token := f.last("token")
	if tokenFile := f.last("token-file"); tokenFile != "" {
		content, err := os.ReadFile(m.ResolvePath(tokenFile))
		if err != nil {
			return "", err
		}
		token = strings.TrimSpace(string(content))
	}
	if token == "" {
		content, _ := os.ReadFile(m.ServerPath("token"))
		token = strings.TrimSpace(string(content))
	}
	if _, password, isFullForm := strings.Cut(token, "::server:"); isFullForm {
		return password, nil
	}
	return token, nil
}

// UnpackedDirectory returns the directory of the programs of the installed binary.
func (m *Machine) UnpackedDirectory() (string, error) {
	release, err := ReadRelease(m.Path)
	return filepath.Join(m.DataDir, "data", release.hash()), err
}

// unpack creates the release's directory and redirects the links, unless that directory exists.
func (m *Machine) unpack(release Release) error {
	dataDirectory := filepath.Join(m.DataDir, "data")
	directory := filepath.Join(dataDirectory, release.hash())
	if fileExists(filepath.Join(directory, "bin/k3s")) {
		return nil
	}
	defer os.RemoveAll(directory + "-tmp")
	for name, content := range map[string][]byte{"k3s": m.cluster.launcher, "cni": []byte(release.Version)} {
		if err := writeFile(filepath.Join(directory+"-tmp", "bin", name), content, 0o755); err != nil {
			return fmt.Errorf("extracting data: %w", err)
		}
	}
	current := filepath.Join(dataDirectory, "current")
	_ = os.Rename(current, filepath.Join(dataDirectory, "previous")) // It does not exist at the first start.
	err := errors.Join(os.Symlink(directory, current), os.Rename(directory+"-tmp", directory),
		os.MkdirAll(filepath.Join(dataDirectory, "cni"), 0o755))
	for _, name := range []string{"cni", "flannel", "bridge"} {
		link := filepath.Join(dataDirectory, "cni", name)
		err = errors.Join(err, os.RemoveAll(link), os.Symlink(filepath.Join(directory, "bin/cni"), link))
	}
	return err
}

package k3sconfig

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v2"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// settings maps the long name of a flag to its values, in the order in which k3s applies them.
type settings map[string][]string

var longFlagNames = map[string]string{"c": "config", "d": "data-dir", "o": "write-kubeconfig", "s": "server", "t": "token"}

// variableSuffixes maps a flag to its environment variable, without the prefix K3S_ or RKE2_.
var variableSuffixes = map[string]string{
	"data-dir": "DATA_DIR", "token": "TOKEN", "token-file": "TOKEN_FILE", "server": "URL", "cluster-init": "CLUSTER_INIT",
	"node-name": "NODE_NAME", "write-kubeconfig": "KUBECONFIG_OUTPUT", "datastore-endpoint": "DATASTORE_ENDPOINT",
	"datastore-cafile": "DATASTORE_CAFILE", "datastore-certfile": "DATASTORE_CERTFILE", "datastore-keyfile": "DATASTORE_KEYFILE",
	"kube-apiserver-image": "KUBE_APISERVER_IMAGE", "kube-controller-manager-image": "KUBE_CONTROLLER_MANAGER_IMAGE",
	"kube-scheduler-image": "KUBE_SCHEDULER_IMAGE", "kube-proxy-image": "KUBE_PROXY_IMAGE",
}

// Setting returns the effective value of a flag. The command line overrides the files, which override the environment.
func (i *Installation) Setting(name string) string {
	if values := i.settings[name]; len(values) > 0 {
		return values[len(values)-1]
	}
	if suffix, ok := variableSuffixes[name]; ok {
		return i.variable(suffix)
	}
	return ""
}

func (i *Installation) variable(suffix string) string {
	return i.environment[strings.ToUpper(i.Program)+"_"+suffix]
}

// IsEnabled reports whether the boolean flag name is true.
func (i *Installation) IsEnabled(name string) bool {
	isEnabled, _ := strconv.ParseBool(i.Setting(name))
	return isEnabled
}

// ListComponentArgs returns the values of the repeatable flag name, such as kubelet-arg, as a component's arguments.
func (i *Installation) ListComponentArgs(name string) (args []string) {
	for _, value := range i.settings[name] {
		flag, content, hasValue := strings.Cut(strings.TrimPrefix(value, "--"), "=")
		if !hasValue {
			content = "true"
		}
		// A trailing + or - appends or prepends to the value that k3s sets.
		args = append(args, "--"+strings.TrimRight(flag, "+-")+"="+content)
	}
	return args
}

func parseCommandLine(args []string) settings {
	parsed := settings{}
	for index := 0; index < len(args); index++ {
		if !strings.HasPrefix(args[index], "-") {
			continue
		}
		name, value, hasValue := strings.Cut(strings.TrimLeft(args[index], "-"), "=")
		name = cmp.Or(longFlagNames[name], name)
		acceptsAnyValue := name == "token" || strings.HasSuffix(name, "-arg")
		switch {
		case hasValue:
		case index+1 < len(args) && (acceptsAnyValue || !strings.HasPrefix(args[index+1], "-")):
			index++
			value = args[index]
		default:
			value = "true"
		}
		parsed[name] = append(parsed[name], value)
	}
	return parsed
}

// readConfigFiles merges the file at configPath, which need not exist, with the drop-ins in configPath.d.
func readConfigFiles(ctx context.Context, h host.Host, configPath string) (settings, error) {
	if strings.Contains(configPath, "://") {
		return nil, upgrade.BadInput("the service's --config is a URL, which is not supported").WithHint("use a local file")
	}
	paths := []string{path.Join("/", configPath)}
	entries, err := readOptionalDirectory(ctx, h, paths[0]+".d")
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if extension := strings.ToLower(path.Ext(entry.Name)); !entry.Mode.IsDir() && (extension == ".yaml" || extension == ".yml") {
			paths = append(paths, path.Join(paths[0]+".d", entry.Name))
		}
	}
	merged := settings{}
	for _, filePath := range paths {
		data, err := readOptionalFile(ctx, h, filePath)
		if err != nil {
			return nil, err
		}
		if err := merged.mergeFile(data); err != nil {
			// The parser's message may quote a token.
			return nil, upgrade.BadInput("%s is not a YAML mapping (%s), so the service cannot start",
				filePath, cmp.Or(lineNumberPattern.FindString(err.Error()), "line 1"))
		}
	}
	return merged, nil
}

var lineNumberPattern = regexp.MustCompile(`line \d+`)

// mergeFile applies one file. A key replaces the earlier values, unless it ends with a plus sign.
func (s settings) mergeFile(data []byte) error {
	var items yaml.MapSlice
	if err := yaml.Unmarshal(data, &items); err != nil {
		return err
	}
	for _, item := range items {
		name, isAppend := strings.CutSuffix(formatScalar(item.Key), "+")
		if name = cmp.Or(longFlagNames[name], name); !isAppend {
			delete(s, name)
		}
		values, isList := item.Value.([]any)
		if !isList {
			values = []any{item.Value}
		}
		for _, value := range values {
			s[name] = append(s[name], formatScalar(value))
		}
	}
	return nil
}

func formatScalar(value any) string {
	if value == nil {
		return ""
	}
	return strings.TrimSpace(fmt.Sprint(value))
}

package kubeadm

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/manifests"
)

// settings maps the name of each separately editable part of a configuration to its JSON value.
// docs/kubeadm.md lists the names, which users give in [Options.DiscardEdits].
type settings map[string]any

// The names of settings, and the prefixes of those that exist once for each key or list entry.
const (
	imageSetting   = "image"
	commandSetting = "command"

	flagPrefix       = "--"
	envPrefix        = "env/"
	portPrefix       = "port/"
	volumePrefix     = "volume/"
	containerPrefix  = "container/"
	labelPrefix      = "label/"
	annotationPrefix = "annotation/"
	specPrefix       = "spec/"
)

type object = map[string]any

// podDocument is a manifest as generic JSON, so that fields unknown to client-go survive an edit.
type podDocument struct {
	root, metadata, spec object
	// container is the component's own container, an entry of spec.containers.
	container object
	component string
}

func parsePodDocument(m manifests.Manifest, component string) (podDocument, error) {
	var root object
	if err := yaml.Unmarshal(m.Bytes(), &root); err != nil {
		return podDocument{}, fmt.Errorf("decode the manifest of %s: %w", component, err)
	}
	return newPodDocument(root, component)
}

// newPodDocument wraps a Pod or a pod template. root has passed validation, so its fields have the expected types.
func newPodDocument(root object, component string) (podDocument, error) {
	d := podDocument{root: root, metadata: asObject(root["metadata"]), spec: asObject(root["spec"]), component: component}
	containers := asList(d.spec["containers"])
	if len(containers) == 0 || d.metadata == nil {
		return d, fmt.Errorf("the pod of %s has no metadata or no container", component)
	}
	d.container = asObject(containers[max(0, slices.IndexFunc(containers, hasName(component)))])
	return d, nil
}

func (d podDocument) encode() (manifests.Manifest, error) {
	text, err := yaml.Marshal(d.root)
	if err != nil {
		return manifests.Manifest{}, err
	}
	return manifests.Parse(text)
}

// readSettings splits the document into settings. Probe ports are resolved to numbers, because kubeadm uses a port
// name only from 1.34.
func (d podDocument) readSettings() settings {
	all := settings{}
	for key, value := range asObject(d.metadata["labels"]) {
		all[labelPrefix+key] = value
	}
	for key, value := range asObject(d.metadata["annotations"]) {
		all[annotationPrefix+key] = value
	}
	for field, value := range d.spec {
		if field != "containers" && field != "volumes" {
			all[specPrefix+field] = value
		}
	}
	for _, container := range asList(d.spec["containers"]) {
		if name := getEntryName(container); name != getEntryName(d.container) {
			all[containerPrefix+name] = container
		}
	}
	for _, volume := range asList(d.spec["volumes"]) {
		name := getEntryName(volume)
		all[volumePrefix+name] = object{"volume": volume, "mounts": filterList(d.container["volumeMounts"], hasName(name))}
	}
	for field, value := range d.container {
		switch field {
		case "name", "command", "args", "volumeMounts":
		case "env":
			for _, variable := range asList(value) {
				all[envPrefix+getEntryName(variable)] = variable
			}
		case "ports":
			for _, port := range asList(value) {
				all[portPrefix+getEntryName(port)] = port
			}
		case "livenessProbe", "readinessProbe", "startupProbe":
			all[field] = d.resolveProbePort(asObject(value))
		default:
			all[field] = value
		}
	}
	command, flags := d.splitCommand()
	all[commandSetting] = command
	for _, flag := range flags {
		all[getFlagName(flag)] = append(asList(all[getFlagName(flag)]), flag)
	}
	maps.DeleteFunc(all, func(_ string, value any) bool { return value == nil })
	return all
}

func (d podDocument) resolveProbePort(probe object) any {
	if probe == nil {
		return nil
	}
	request := asObject(probe["httpGet"])
	name, _ := request["port"].(string)
	for _, port := range filterList(d.container["ports"], hasName(name)) {
		probe, request = maps.Clone(probe), maps.Clone(request)
		probe["httpGet"], request["port"] = request, asObject(port)["containerPort"]
	}
	return probe
}

var flagPattern = regexp.MustCompile(`^--?([A-Za-z][^=]*)`)

func getFlagName(flag any) string {
	return flagPrefix + flagPattern.FindStringSubmatch(fmt.Sprint(flag))[1]
}

// splitCommand returns the program and its flags, each as one argument. If the program
// is a wrapper, its arguments are not the component's flags and stay in the command.
func (d podDocument) splitCommand() (command, flags []any) {
	arguments := slices.Concat(asList(d.container["command"]), asList(d.container["args"]))
	if len(arguments) > 0 && !flagPattern.MatchString(fmt.Sprint(arguments[0])) && path.Base(fmt.Sprint(arguments[0])) != d.component {
		return arguments, nil
	}
	for _, argument := range arguments {
		switch last := len(flags) - 1; {
		case flagPattern.MatchString(fmt.Sprint(argument)):
			flags = append(flags, argument)
		case last >= 0 && !strings.Contains(fmt.Sprint(flags[last]), "="):
			flags[last] = fmt.Sprint(flags[last], "=", argument)
		default:
			command = append(command, argument)
		}
	}
	return command, flags
}

// applyEdit sets the node's value of e in the document. A kept image repository gets the document's tag.
func (d podDocument) applyEdit(e edit) {
	if e.setting == imageSetting && isRepository(fmt.Sprint(e.current)) {
		e.current = fmt.Sprint(e.current) + strings.TrimPrefix(getString(d.container, imageSetting), fmt.Sprint(e.configured))
	}
	d.setValue(e.setting, e.current)
}

// setValue sets a setting to a value from [podDocument.readSettings]. A nil value removes the setting.
func (d podDocument) setValue(name string, value any) {
	prefix, key, hasPrefix := strings.Cut(name, "/")
	if hasPrefix {
		prefix += "/"
	}
	switch {
	case name == commandSetting || strings.HasPrefix(name, flagPrefix):
		command, flags := d.splitCommand()
		if name == commandSetting {
			command = asList(value)
		} else {
			flags = replaceEntries(flags, func(flag any) bool { return getFlagName(flag) == name }, asList(value)...)
		}
		delete(d.container, "args")
		if len(command) == 0 { // The image's entry point takes the flags.
			delete(d.container, "command")
			setField(d.container, "args", flags)
		} else {
			d.container["command"] = slices.Concat(command, flags)
		}
	case prefix == labelPrefix || prefix == annotationPrefix:
		field := strings.TrimSuffix(prefix, "/") + "s"
		entries := object{}
		maps.Copy(entries, asObject(d.metadata[field]))
		setField(entries, key, value)
		d.metadata[field] = entries
	case prefix == specPrefix:
		setField(d.spec, key, value)
	case prefix == containerPrefix:
		setEntries(d.spec, "containers", key, value)
	case prefix == envPrefix:
		setEntries(d.container, "env", key, value)
	case prefix == portPrefix:
		setEntries(d.container, "ports", key, value)
	case prefix == volumePrefix:
		setEntries(d.spec, "volumes", key, asObject(value)["volume"])
		setEntries(d.container, "volumeMounts", key, asList(asObject(value)["mounts"])...)
	default:
		setField(d.container, name, value)
	}
}

// setField deletes the field if value is nil or an empty list.
func setField(parent object, field string, value any) {
	if list, isList := value.([]any); value == nil || isList && len(list) == 0 {
		delete(parent, field)
		return
	}
	parent[field] = value
}

// setEntries replaces the entries with the given name in a list field. Nil entries are omitted.
func setEntries(parent object, field, name string, entries ...any) {
	entries = filterList(entries, func(entry any) bool { return entry != nil })
	setField(parent, field, replaceEntries(asList(parent[field]), hasName(name), entries...))
}

// replaceEntries inserts the new entries at the index of the first match, or else at the end.
func replaceEntries(list []any, matches func(any) bool, entries ...any) []any {
	index := slices.IndexFunc(list, matches)
	if index < 0 {
		index = len(list)
	}
	return slices.Insert(slices.DeleteFunc(slices.Clone(list), matches), index, entries...)
}

func filterList(list any, matches func(any) bool) []any {
	return slices.DeleteFunc(slices.Clone(asList(list)), func(entry any) bool { return !matches(entry) })
}

// getEntryName returns the name of a list entry. For an unnamed port it returns the number.
func getEntryName(entry any) string {
	return fmt.Sprint(cmp.Or(asObject(entry)["name"], asObject(entry)["containerPort"]))
}

func hasName(name string) func(any) bool {
	return func(entry any) bool { return getEntryName(entry) == name }
}

// getString returns a field of parent, or "" if it is absent or not a string.
func getString(parent object, field string) string {
	value, _ := parent[field].(string)
	return value
}

func asObject(value any) object {
	fields, _ := value.(object)
	return fields
}

func asList(value any) []any {
	list, _ := value.([]any)
	return list
}

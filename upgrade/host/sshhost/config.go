package sshhost

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/quorate-go/quorate/upgrade/host"
)

// noConfig is the value that disables [Login.Config], and many options of ssh_config.
const noConfig = "none"

// destination holds the values that ssh takes from its command line. Only name is required.
type destination struct{ user, name, port, proxyJump string }

// target is the evaluated configuration of one machine.
type target struct {
	user, hostName, port, hostKeyAlias string

	identityFiles, certificateFiles []string
	identitiesOnly                  bool
	agentSocket                     string

	knownHostsFiles []string
	// knownHostsRequired makes a missing file an error.
	knownHostsRequired bool

	proxyCommand, proxyJump string
	// jump is the last host of proxyJump.
	jump *target
}

// localUser has two home directories: home is $HOME, and sshHome is the one in the password database, which ssh uses.
type localUser struct {
	name, home, sshHome string
	registered          bool
}

func lookUpLocalUser() localUser {
	home, _ := os.UserHomeDir()
	account, err := user.Current()
	if err != nil {
		return localUser{home: home, sshHome: home}
	}
	return localUser{account.Username, cmp.Or(home, account.HomeDir), account.HomeDir, true}
}

// evaluateConfig resolves d against the ssh_config file.
func evaluateConfig(ctx context.Context, file string, d destination) (*target, error) {
	local := lookUpLocalUser()
	options, err := queryOptions(ctx, file, d, local)
	if err != nil {
		return nil, err
	}
	option := func(key string) string {
		if len(options[key]) == 0 || options[key][0] == noConfig {
			return ""
		}
		return options[key][0]
	}
	t := &target{
		user: cmp.Or(option("user"), d.user, local.name), port: cmp.Or(option("port"), d.port, "22"),
		hostName: strings.ToLower(cmp.Or(option("hostname"), d.name)), hostKeyAlias: option("hostkeyalias"),
		identitiesOnly: option("identitiesonly") == "yes", agentSocket: os.Getenv("SSH_AUTH_SOCK"),
	}
	switch {
	case t.user == "":
		return nil, errors.New("Login.User is required, because the local user's name is unknown")
	case option("revokedhostkeys") != "":
		return nil, errors.New("RevokedHostKeys is not supported: list those keys as @revoked in known_hosts")
	case option("proxyusefdpass") == "yes" && option("proxycommand") != "":
		return nil, errors.New("ProxyUseFdpass is not supported")
	}

	// ssh -G leaves the tokens and variables of these four options unexpanded.
	hostname, _ := os.Hostname()
	shortHostname, _, _ := strings.Cut(hostname, ".")
	tokens := strings.NewReplacer("%%", "%", "%d", local.home, "%h", t.hostName, "%i", strconv.Itoa(os.Getuid()),
		"%k", cmp.Or(t.hostKeyAlias, d.name), "%L", shortHostname, "%l", hostname,
		"%n", d.name, "%p", t.port, "%r", t.user, "%u", local.name)
	t.proxyCommand, t.proxyJump = tokens.Replace(option("proxycommand")), tokens.Replace(option("proxyjump"))
	for _, path := range options["identityfile"] {
		t.identityFiles = append(t.identityFiles, local.expandPath(tokens.Replace(path)))
	}
	for _, path := range options["certificatefile"] {
		t.certificateFiles = append(t.certificateFiles, local.expandPath(tokens.Replace(path)))
	}

	if socket := option("identityagent"); strings.HasPrefix(socket, "$") {
		t.agentSocket = os.ExpandEnv(socket)
	} else if len(options["identityagent"]) > 0 && socket != "SSH_AUTH_SOCK" {
		t.agentSocket = local.expandPath(socket)
	}
	for _, list := range []string{option("userknownhostsfile"), option("globalknownhostsfile")} {
		// ssh -G joins the paths with spaces, which a path may also contain.
		for path := range strings.Lines(pathBoundaryPattern.ReplaceAllString(list, "\n$1")) {
			t.knownHostsFiles = append(t.knownHostsFiles, local.expandPath(strings.TrimSpace(path)))
		}
	}
	return t, nil
}

var (
	pathBoundaryPattern = regexp.MustCompile(` ([/~]|[A-Za-z]:)`)
	variablePattern     = regexp.MustCompile(`\$\{\w+\}`)
)

// expandPath expands ~ and ${NAME}, and moves a path that ssh has expanded into $HOME.
func (u localUser) expandPath(path string) string {
	if rest, ok := strings.CutPrefix(path, u.sshHome+"/.ssh/"); ok {
		path = "~/.ssh/" + rest
	}
	path = variablePattern.ReplaceAllStringFunc(path, os.ExpandEnv)
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		return filepath.Join(cmp.Or(u.home, string(filepath.Separator)), rest)
	}
	return path
}

// queryOptions returns the output of ssh -G by keyword, which covers Include, Match and
// canonicalisation as the installed OpenSSH does. Without a configuration it returns OpenSSH's defaults.
func queryOptions(ctx context.Context, file string, d destination, local localUser) (map[string][]string, error) {
	if _, err := exec.LookPath("ssh"); file == "" && err != nil {
		file = noConfig
	}
	if file == "" && (local.home != local.sshHome || !local.registered) {
		file = local.expandPath("~/.ssh/config")
		if _, err := os.Stat(file); err != nil {
			file = noConfig
		}
	}
	if file == noConfig {
		return map[string][]string{
			"identityfile":         {"~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"},
			"userknownhostsfile":   {"~/.ssh/known_hosts"},
			"globalknownhostsfile": {"/etc/ssh/ssh_known_hosts"},
		}, nil
	}
	args := []string{"-G", "-T"}
	for _, flag := range [][]string{{"-F", file}, {"-l", d.user}, {"-p", d.port}, {"-J", d.proxyJump}} {
		if flag[1] != "" {
			args = append(args, flag...)
		}
	}
	output, err := host.Local().Run(ctx, host.Command{Path: "ssh", Args: append(args, "--", d.name)})
	if err != nil {
		return nil, fmt.Errorf("ssh -G: %w", err)
	}
	options := map[string][]string{}
	for line := range strings.Lines(string(output)) {
		key, value, _ := strings.Cut(strings.TrimRight(line, "\r\n"), " ")
		options[key] = append(options[key], value)
	}
	return options, nil
}

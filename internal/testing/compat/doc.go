// Package compat keeps the library usable from outside its repository.
//
// install.sh installs it by the manual's commands and runs the programs below
// this directory, build.sh builds it for other platforms and beside Cluster API,
// and the test type-checks the manual's Go.
package compat

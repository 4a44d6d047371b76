#!/bin/sh
# api METHOD ROUTE [BODY [CURL_OPTION]...]
#
# Calls the VMM on api.sock, and prints the response's body and then ROUTE=STATUS.
method=$1 route=$2 body=$3
shift $(($# < 3 ? $# : 3))
case $route in /*) path=$route ;; *) path=/api/v1/$route ;; esac
exec /lab/run/curl --silent --show-error --unix-socket api.sock --request "$method" \
	${body:+--data "$body"} --write-out "$route=%{http_code}\n" "$@" "http://localhost$path"
